set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS html/page.css)
file(READ html/page.css style_sheet)
file(CONFIGURE OUTPUT page.css.inc CONTENT "R\"css(@style_sheet@)css\"\n" @ONLY)

attncheck_library(attncheck_reports
  bench_table.cpp
  folder.cpp json_report.cpp score_table.cpp terminal.cpp text.cpp
  html/charts.cpp html/page.cpp)
target_include_directories(attncheck_reports PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(attncheck_reports PUBLIC attncheck_campaign)
target_compile_definitions(attncheck_reports PUBLIC ATTNCHECK_VERSION="${PROJECT_VERSION}")
