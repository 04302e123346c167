# What a worker needs. It stays free of RapidCheck, whose library is not position-independent everywhere.
attncheck_library(attncheck_judge
  bench/resident_tensors.cpp bench/timer.cpp
  cases/case_file.cpp cases/declaration.cpp cases/features.cpp cases/json_text.cpp cases/where.cpp
  cases/where_parser.cpp cases/priming.cpp
  diagnosis/evidence.cpp diagnosis/explain.cpp diagnosis/fitted_hypotheses.cpp diagnosis/gradient_hypotheses.cpp
  diagnosis/gradient_readback.cpp diagnosis/growths.cpp diagnosis/hazards.cpp
  diagnosis/locate.cpp diagnosis/loosened.cpp
  diagnosis/mask_differences.cpp diagnosis/mask_hypotheses.cpp diagnosis/pictures.cpp diagnosis/precision.cpp
  diagnosis/readback.cpp diagnosis/result_hypotheses.cpp diagnosis/rope_hypotheses.cpp
  diagnosis/score_hypotheses.cpp diagnosis/stale_hypotheses.cpp diagnosis/stray_reads.cpp
  diagnosis/misplaced.cpp diagnosis/table_readback.cpp diagnosis/weight_readback.cpp diagnosis/wording.cpp
  inputs/attention_inputs.cpp inputs/families.cpp inputs/mask_patterns.cpp inputs/rope_inputs.cpp
  inputs/row_sample.cpp inputs/side_tensors.cpp
  judge/compare.cpp judge/judge.cpp
  run/check.cpp run/gpu_device.cpp run/host_device.cpp run/memory.cpp run/plugin.cpp run/runner.cpp
  run/runner_attention.cpp run/runner_timing.cpp run/stage.cpp run/views.cpp
  score/eager.cpp score/peer_rules.cpp
  worker/messages.cpp worker/serve.cpp
  export.cpp)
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

attncheck_library(attncheck_campaign
  bench/bench.cpp bench/result.cpp bench/suites.cpp tune/selection.cpp tune/tune.cpp
  campaign/campaign.cpp campaign/coverage.cpp campaign/crew.cpp campaign/investigator.cpp campaign/known.cpp
  campaign/likeness.cpp campaign/pool.cpp campaign/result.cpp campaign/steering.cpp campaign/triage.cpp
  campaign/inquiry.cpp campaign/proposed_entries.cpp campaign/witness.cpp worker/nursery.cpp
  cases/draw_long_sum.cpp cases/draw_options.cpp cases/draw_shape.cpp cases/generator.cpp cases/neighbours.cpp
  cases/budget.cpp cases/draw_bulky.cpp cases/draw_where.cpp cases/leaps.cpp cases/unusual.cpp
  diagnosis/conditions.cpp diagnosis/head_count.cpp diagnosis/history.cpp diagnosis/length_order.cpp
  diagnosis/size_rules.cpp
  diagnosis/strides.cpp
  score/peer_grid.cpp score/score.cpp worker/command.cpp worker/last_output.cpp worker/process.cpp worker/worker.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/corpus.cpp)
target_link_libraries(attncheck_campaign PUBLIC attncheck_judge rapidcheck)

attncheck_test(fuzz_test
  SOURCES tests/bounds_test.cpp tests/campaign_test.cpp tests/case_file_test.cpp tests/generator_test.cpp
          tests/bench_test.cpp tests/crew_test.cpp tests/inputs_test.cpp tests/judge_test.cpp tests/stage_test.cpp
          tests/last_output_test.cpp tests/proposed_entries_test.cpp tests/strides_test.cpp tests/where_test.cpp
  LIBRARIES attncheck_campaign)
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
