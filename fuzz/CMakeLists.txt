# What crosses the pipe, and so serves both sides. Like the worker, it stays free of RapidCheck, whose library is not
# position-independent everywhere.
sources_in(sources case case/features inputs storage machine protocol)
attncheck_library(attncheck_shared ${sources})
target_link_libraries(attncheck_shared PUBLIC attncheck_reference attncheck_plugin_header nlohmann_json::nlohmann_json)
target_compile_definitions(attncheck_shared PUBLIC ATTNCHECK_VERSION="${PROJECT_VERSION}")

sources_in(sources device judge runner probe worker)
attncheck_library(attncheck_worker ${sources})
target_link_libraries(attncheck_worker PUBLIC attncheck_shared Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB regressions CONFIGURE_DEPENDS regressions/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${regressions})
set(corpus_entries "")
foreach(path IN LISTS regressions)
  get_filename_component(name ${path} NAME_WE)
  file(READ ${path} text)
  string(APPEND corpus_entries "      {\"${name}\", parse_case_file(R\"json(${text})json\")},\n")
endforeach()
configure_file(case/corpus.cpp.in corpus.cpp @ONLY)

sources_in(sources shrink generate process isolate findings campaign)
attncheck_library(attncheck_campaign ${sources} ${CMAKE_CURRENT_BINARY_DIR}/corpus.cpp)
target_link_libraries(attncheck_campaign PUBLIC attncheck_shared rapidcheck Threads::Threads)

file(GLOB test_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} tests/*_test.cpp)
attncheck_test(fuzz_test SOURCES ${test_sources} LIBRARIES attncheck_campaign attncheck_worker attncheck_wording)
if(ATTNCHECK_TESTS)
  attncheck_test_plugin(misbehaving)
  add_library(mock_driver MODULE tests/mock_driver.c)
  set_target_properties(mock_driver PROPERTIES
    OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/mock_driver)
  add_dependencies(fuzz_test misbehaving product)
endif()
