# fuzz_case, fuzz_known, fuzz_where and fuzz_report, in the build folder.
# The readers and what shows their results are instrumented, and the rest comes from the libraries.
file(GLOB sources ${PROJECT_SOURCE_DIR}/fuzz/case/*.cpp ${PROJECT_SOURCE_DIR}/fuzz/case/features/*.cpp
  ${PROJECT_SOURCE_DIR}/fuzz/findings/*.cpp ${PROJECT_SOURCE_DIR}/fuzz/campaign/result.cpp
  *.cpp html/*.cpp tests/readers.cpp)

attncheck_library(fuzzed_readers ${sources})
target_include_directories(fuzzed_readers PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(fuzzed_readers PUBLIC
  -O1 -ffunction-sections -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
target_link_options(fuzzed_readers PUBLIC -fsanitize=fuzzer,address,undefined LINKER:--gc-sections)
target_link_libraries(fuzzed_readers PRIVATE attncheck_tools)

add_custom_target(reader_fuzzers)
foreach(reader case known where report)
  add_executable(fuzz_${reader} tests/readers_fuzzer.cpp)
  target_compile_definitions(fuzz_${reader} PRIVATE ATTNCHECK_READER="${reader}")
  target_link_libraries(fuzz_${reader} PRIVATE fuzzed_readers)
  set_target_properties(fuzz_${reader} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_dependencies(reader_fuzzers fuzz_${reader})
endforeach()
