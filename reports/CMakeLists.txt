attncheck_library(attncheck_reports bench_table.cpp folder.cpp json_report.cpp score_table.cpp terminal.cpp text.cpp)
target_link_libraries(attncheck_reports PUBLIC attncheck_campaign)
target_compile_definitions(attncheck_reports PUBLIC ATTNCHECK_VERSION="${PROJECT_VERSION}")
