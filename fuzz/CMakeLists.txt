function(glob_sources result)
  file(GLOB found CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${ARGN})
  set(${result} ${found} PARENT_SCOPE)
endfunction()

glob_sources(campaign_sources
  campaign/*.cpp tune/*.cpp bench/bench.cpp bench/result.cpp bench/suites.cpp score/peer_grid.cpp score/score.cpp
  cases/draw_*.cpp cases/budget.cpp cases/generator.cpp cases/leaps.cpp cases/neighbours.cpp cases/unusual.cpp
  diagnosis/conditions.cpp diagnosis/head_count.cpp diagnosis/history.cpp diagnosis/length_order.cpp
  diagnosis/size_rules.cpp diagnosis/strides.cpp
  worker/command.cpp worker/last_output.cpp worker/nursery.cpp worker/process.cpp worker/worker.cpp)
glob_sources(test_sources tests/*_test.cpp)

# All the rest is what a worker needs. It stays free of RapidCheck, whose library is not position-independent everywhere.
glob_sources(worker_sources *.cpp */*.cpp)
list(FILTER worker_sources EXCLUDE REGEX "^tests/")
list(REMOVE_ITEM worker_sources ${campaign_sources})
attncheck_library(attncheck_judge ${worker_sources})
target_link_libraries(attncheck_judge PUBLIC
  attncheck_reference attncheck_plugin_header nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE Eigen3::Eigen)

target_compile_definitions(attncheck_judge PUBLIC ATTNCHECK_VERSION="${PROJECT_VERSION}")

file(GLOB regressions CONFIGURE_DEPENDS regressions/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${regressions})
set(corpus_entries "")
foreach(path IN LISTS regressions)
  get_filename_component(name ${path} NAME_WE)
  file(READ ${path} text)
  string(APPEND corpus_entries "      {\"${name}\", parse_case_file(R\"json(${text})json\")},\n")
endforeach()
configure_file(cases/corpus.cpp.in corpus.cpp @ONLY)

attncheck_library(attncheck_campaign ${campaign_sources} ${CMAKE_CURRENT_BINARY_DIR}/corpus.cpp)
target_link_libraries(attncheck_campaign PUBLIC attncheck_judge rapidcheck)

attncheck_test(fuzz_test SOURCES ${test_sources} LIBRARIES attncheck_campaign)
if(ATTNCHECK_TESTS)
  foreach(name misbehaving tunable)
    add_library(${name} MODULE tests/${name}.cpp)
    target_link_libraries(${name} PRIVATE attncheck_cpu_kernel)
    set_target_properties(${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
    add_dependencies(fuzz_test ${name})
  endforeach()
  add_library(mock_driver MODULE tests/mock_driver.c)
  set_target_properties(mock_driver PROPERTIES
    OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/mock_driver)
  add_dependencies(fuzz_test product)
endif()
