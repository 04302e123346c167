join_by_folder(sources attncheck
  bench.cpp demo.cpp inspect.cpp kernel_names.cpp main.cpp merge.cpp plan.cpp probe.cpp run.cpp score.cpp tune.cpp)
add_executable(attncheck ${sources})
target_link_libraries(attncheck PRIVATE attncheck_reports CLI11::CLI11)
set_target_properties(attncheck PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(product attncheck)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(attncheck PRIVATE cpu_floor.c)
  set_source_files_properties(cpu_floor.c PROPERTIES COMPILE_OPTIONS -mno-avx)
endif()
