sources_in(sources worker)
attncheck_library(attncheck_tools_worker ${sources})
target_link_libraries(attncheck_tools_worker PUBLIC attncheck_worker PRIVATE Eigen3::Eigen)

sources_in(sources bench export probe score tune)
attncheck_library(attncheck_tools ${sources})
target_link_libraries(attncheck_tools PUBLIC attncheck_campaign attncheck_tools_worker)

attncheck_test(tools_test SOURCES tests/bench_test.cpp tests/peer_rules_test.cpp LIBRARIES attncheck_tools)
if(ATTNCHECK_TESTS)
  attncheck_test_plugin(tunable)
  add_dependencies(tools_test tunable product)
endif()
