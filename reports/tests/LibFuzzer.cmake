# fuzz_case, fuzz_known, fuzz_where and fuzz_report, in the build folder.
# They are built from the readers and what shows their results alone.
set(sources
  reference/case reference/field_table reference/fields reference/formats reference/spelling
  fuzz/cases/case_file fuzz/cases/declaration fuzz/cases/features fuzz/cases/json_text fuzz/cases/neighbours
  fuzz/cases/unusual fuzz/cases/where fuzz/cases/where_parser
  fuzz/campaign/known fuzz/campaign/likeness fuzz/campaign/result fuzz/diagnosis/head_count
  reports/json_reader reports/json_report reports/junit reports/markdown reports/merge reports/phrases
  reports/terminal reports/text reports/html/charts reports/html/coverage reports/html/page
  reports/html/pictures reports/html/run_page reports/tests/readers)
list(TRANSFORM sources REPLACE ".+" "${PROJECT_SOURCE_DIR}/\\0.cpp")

attncheck_library(fuzzed_readers ${sources})
target_include_directories(fuzzed_readers PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(fuzzed_readers PRIVATE ATTNCHECK_VERSION="${PROJECT_VERSION}")
target_compile_options(fuzzed_readers PUBLIC
  -O1 -ffunction-sections -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
target_link_options(fuzzed_readers PUBLIC -fsanitize=fuzzer,address,undefined LINKER:--gc-sections)
target_link_libraries(fuzzed_readers PRIVATE attncheck_plugin_header fmt::fmt nlohmann_json::nlohmann_json rapidcheck)
set_source_files_properties(${PROJECT_SOURCE_DIR}/reference/formats.cpp PROPERTIES
  INCLUDE_DIRECTORIES $<TARGET_PROPERTY:Eigen3::Eigen,INTERFACE_INCLUDE_DIRECTORIES>)

add_custom_target(reader_fuzzers)
foreach(reader case known where report)
  add_executable(fuzz_${reader} tests/readers_fuzzer.cpp)
  target_compile_definitions(fuzz_${reader} PRIVATE ATTNCHECK_READER="${reader}")
  target_link_libraries(fuzz_${reader} PRIVATE fuzzed_readers)
  set_target_properties(fuzz_${reader} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_dependencies(reader_fuzzers fuzz_${reader})
endforeach()
