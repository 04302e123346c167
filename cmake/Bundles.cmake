# Even joined by folder, much of the harness's compile time goes on the same headers and templates. With
# ATTNCHECK_BUNDLES its folders are compiled in a few files. Any change then costs a minute, so it is for whole builds.
# The private names of a bundle's files must differ.

# Has `target` compile these of the files under joined/ as one. Whatever links their own targets must link it too.
function(bundle name target options)
  set(includes "")
  foreach(pattern IN LISTS ARGN)
    get_property(members GLOBAL PROPERTY ATTNCHECK_JOINED)
    list(FILTER members INCLUDE REGEX "^attncheck_${pattern}\\.cpp$")
    foreach(member IN LISTS members)
      cmake_path(GET member PARENT_PATH owner)
      set_property(SOURCE ${PROJECT_BINARY_DIR}/joined/${member} TARGET_DIRECTORY ${owner} PROPERTY HEADER_FILE_ONLY ON)
      string(APPEND includes "#include \"${member}\"  // NOLINT(bugprone-suspicious-include)\n")
    endforeach()
  endforeach()
  set(file ${PROJECT_BINARY_DIR}/joined/${name}.cpp)
  file(CONFIGURE OUTPUT ${file} CONTENT "${includes}")
  target_sources(${target} PRIVATE ${file})
  set_property(SOURCE ${file} TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS ${options})
endfunction()

set(logic -O1)
set(arithmetic -O3)
if(ATTNCHECK_QUICK_COMPILE)
  set(logic -Og)
  set(arithmetic -O2 -ftree-vectorize $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic>)
  foreach(target attncheck_reference attncheck_cpu_kernel plugin_cpu)
    target_compile_options(${target} PRIVATE ${arithmetic})
  endforeach()
  # Each of their kernels replaces one small step. The loops around it are in attncheck_cpu_kernel.
  target_compile_options(plugin_faults PRIVATE -Og)
  target_compile_options(plugin_variants PRIVATE -O1)
endif()

# The Python extension links only the first two.
bundle(worker_arithmetic attncheck_shared "${arithmetic}" "shared/(features|inputs|storage)" "worker/(device|judge)")
bundle(worker_logic attncheck_shared ${logic}
  "shared/(case|machine|protocol)" "worker/(probe|runner|worker)" "(tools_worker|pages|wording)/.*")
target_link_libraries(attncheck_shared PUBLIC Threads::Threads ${CMAKE_DL_LIBS} PRIVATE Eigen3::Eigen)
target_include_directories(attncheck_shared PRIVATE ${PROJECT_BINARY_DIR}/reports)
bundle(campaign attncheck_campaign ${logic} "(campaign|tools|reports)/.*")
