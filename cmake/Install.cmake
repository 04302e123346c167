# What `cmake --install` and the wheel hold. The executable finds its plug-ins and its Python package beside itself.

if(POLICY CMP0177)
  cmake_policy(SET CMP0177 NEW)  # "./include" is "include"
endif()
include(CMakePackageConfigHelpers)

if(SKBUILD)
  set(prefix attncheck)
  set(home attncheck/bin)
  install(TARGETS python_core LIBRARY DESTINATION attncheck)
  install(FILES python/pytest_attncheck.py DESTINATION .)
  # A wheel must also work where fmt is not installed.
  get_target_property(fmt_type fmt::fmt TYPE)
  if(fmt_type STREQUAL "SHARED_LIBRARY")
    install(CODE "file(REAL_PATH [[$<TARGET_FILE:fmt::fmt>]] library)
      file(INSTALL \${library} DESTINATION \${CMAKE_INSTALL_PREFIX}/${home}
        RENAME $<TARGET_SONAME_FILE_NAME:fmt::fmt>)")
    set_target_properties(attncheck PROPERTIES INSTALL_RPATH $ORIGIN)
    set_target_properties(python_core PROPERTIES INSTALL_RPATH $ORIGIN/bin)
  endif()
else()
  set(prefix .)
  set(home libexec/attncheck)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/python/attncheck DESTINATION ${home}/python PATTERN __pycache__ EXCLUDE)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/links)
  file(CREATE_LINK ../${home}/attncheck ${PROJECT_BINARY_DIR}/links/attncheck SYMBOLIC)
  install(FILES ${PROJECT_BINARY_DIR}/links/attncheck DESTINATION bin)
endif()

install(TARGETS attncheck RUNTIME DESTINATION ${home})
get_property(plugins GLOBAL PROPERTY ATTNCHECK_PLUGINS)
install(TARGETS ${plugins} LIBRARY DESTINATION ${home}/plugins)
install(DIRECTORY kernels/include/ reference/include/ DESTINATION ${prefix}/include)

cmake_path(RELATIVE_PATH home BASE_DIRECTORY ${prefix} OUTPUT_VARIABLE home_from_prefix)
configure_file(cmake/attncheck-config.cmake.in attncheck-config.cmake @ONLY)
write_basic_package_version_file(attncheck-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/attncheck-config.cmake ${PROJECT_BINARY_DIR}/attncheck-config-version.cmake
  DESTINATION ${prefix}/share/attncheck)
