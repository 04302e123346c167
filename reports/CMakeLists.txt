set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS html/page.css)
file(READ html/page.css style_sheet)
file(CONFIGURE OUTPUT page.css.inc CONTENT "R\"css(@style_sheet@)css\"\n" @ONLY)

# Apart, since the Python package words a location too, and must stay free of RapidCheck.
sources_in(sources wording)
attncheck_library(attncheck_wording ${sources})
target_link_libraries(attncheck_wording PUBLIC fmt::fmt)

# Likewise, since it draws the page of a watched model.
attncheck_library(attncheck_pages text.cpp html/charts.cpp html/page.cpp html/pictures.cpp html/watch_page.cpp)
target_include_directories(attncheck_pages PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(attncheck_pages PUBLIC fmt::fmt)

attncheck_library(attncheck_reports
  bench_baseline.cpp bench_table.cpp timing_report.cpp timing_summary.cpp tune_table.cpp
  folder.cpp json_reader.cpp json_report.cpp junit.cpp markdown.cpp merge.cpp own_files.cpp phrases.cpp
  score_table.cpp shortfalls.cpp terminal.cpp whole_file.cpp
  html/coverage.cpp html/run_page.cpp html/score_page.cpp html/timing_page.cpp)
target_link_libraries(attncheck_reports PUBLIC attncheck_tools attncheck_pages attncheck_wording)

attncheck_test(reports_test
  SOURCES tests/readers.cpp tests/readers_test.cpp tests/reports_test.cpp LIBRARIES attncheck_reports)

option(ATTNCHECK_LIBFUZZER "Build libFuzzer targets for the readers, with Clang" OFF)
if(ATTNCHECK_LIBFUZZER)
  include(tests/LibFuzzer.cmake)
endif()
