# The package is laid out at python/attncheck beside the executable, whose Python workers run it from there.
set(package ${PROJECT_BINARY_DIR}/python/attncheck)
file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/attncheck
  attncheck/*.py attncheck/*.pyi attncheck/*.json attncheck/py.typed)
foreach(file IN LISTS files)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/attncheck/${file})
  add_custom_command(OUTPUT ${package}/${file} DEPENDS ${source}
    COMMAND ${CMAKE_COMMAND} -E copy ${source} ${package}/${file} VERBATIM)
  list(APPEND copies ${package}/${file})
endforeach()
add_custom_target(python_files ALL DEPENDS ${copies})
add_dependencies(product python_files)

if(ATTNCHECK_PYTHON AND NOT ATTNCHECK_SANITIZE)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
endif()
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind QUIET CONFIG)
endif()
if(NOT nanobind_FOUND)
  if(SKBUILD)
    message(FATAL_ERROR "The package needs nanobind and Python's headers (python3-dev on Debian and Ubuntu)")
  endif()
  message(STATUS "No Python with headers and nanobind: Python kernels will need `pip install .`")
  return()
endif()

nanobind_add_module(python_core NB_SUPPRESS_WARNINGS
  core/declaring.cpp core/judging.cpp core/module.cpp core/serving.cpp core/shard_plan.cpp)
target_link_libraries(python_core PRIVATE attncheck_judge)
# Our warning flags are for our code.
target_compile_options(nanobind-static PRIVATE -w)
set_target_properties(python_core PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
add_dependencies(product python_core)
if(NOT SKBUILD)
  file(WRITE ${package}/_built_for.txt "${Python_EXECUTABLE}\n")
endif()
