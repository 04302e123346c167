attncheck_library(attncheck_reference
  attention.cpp block.cpp blocking.cpp bounds_backward.cpp bounds_forward.cpp equations.cpp
  declared_dots.cpp declared_sums.cpp roundings.cpp
  formats.cpp masks.cpp pages.cpp parallel.cpp probable.cpp probable_sums.cpp probable_terms.cpp problem.cpp
  products.cpp merge.cpp rope.cpp rope_qk.cpp scores.cpp shards.cpp spelling.cpp tensor.cpp)
target_link_libraries(attncheck_reference PUBLIC fmt::fmt PRIVATE Eigen3::Eigen OpenMP::OpenMP_CXX)
# The reference has threads of its own, and its results must not depend on how many.
target_compile_definitions(attncheck_reference PRIVATE EIGEN_DONT_PARALLELIZE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(attncheck_reference PRIVATE products_avx512.cpp)
  set_source_files_properties(products_avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512dq;-mavx512vl" COMPILE_DEFINITIONS Eigen=EigenAvx512 SKIP_PRECOMPILE_HEADERS ON)
endif()

if(ATTNCHECK_TESTS)
  add_library(rounding_probe MODULE tests/rounding_probe.cpp)
  target_link_libraries(rounding_probe PRIVATE attncheck_reference)
  add_library(reference_timer MODULE ${PROJECT_SOURCE_DIR}/benchmarks/reference_timer.cpp)
  target_link_libraries(reference_timer PRIVATE attncheck_reference)
  foreach(name false_alarms smallest_error)
    add_executable(${name} EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/benchmarks/${name}.cpp)
    target_link_libraries(${name} PRIVATE attncheck_campaign attncheck_worker)
    target_compile_definitions(${name} PRIVATE ATTNCHECK_PLUGINS="${PROJECT_BINARY_DIR}/plugins/")
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
    add_dependencies(${name} plugin_cpu plugin_variants)
  endforeach()
  # It sees the public header and nothing else of the project.
  add_library(shard_probe MODULE tests/shard_probe.cpp)
  target_include_directories(shard_probe PRIVATE include)
  set_target_properties(rounding_probe reference_timer shard_probe PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
attncheck_test(reference_test
  SOURCES tests/attention_test.cpp tests/laws_test.cpp tests/numerics_test.cpp tests/rope_test.cpp
          tests/shards_test.cpp
  LIBRARIES attncheck_reference rapidcheck Eigen3::Eigen OpenMP::OpenMP_CXX)
