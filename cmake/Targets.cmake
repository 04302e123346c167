# The three kinds of target in this project: parts, plug-ins and tests.

# The command and its plug-ins, without the tests.
add_custom_target(product)

function(sources_in result)
  list(TRANSFORM ARGN APPEND /*.cpp)
  file(GLOB found CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${ARGN})
  set(${result} ${found} PARENT_SCOPE)
endfunction()

function(attncheck_library name)
  join_by_folder(sources ${name} ${ARGN})
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
endfunction()

# A plug-in lands at plugins/NAME.so beside the executable, where built-in names are looked up.
function(attncheck_plugin name)
  join_by_folder(sources plugin_${name} ${ARGN})
  add_library(plugin_${name} MODULE ${sources})
  target_link_libraries(plugin_${name} PRIVATE attncheck_kernel_common)
  add_dependencies(product plugin_${name})
  set_property(GLOBAL APPEND PROPERTY ATTNCHECK_PLUGINS plugin_${name})
  set_target_properties(plugin_${name} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/plugins)
endfunction()

if(ATTNCHECK_TESTS)
  enable_testing()
  include(GoogleTest)
endif()

# tests/NAME.cpp, which lands at NAME.so beside the executable.
function(attncheck_test_plugin name)
  add_library(${name} MODULE tests/${name}.cpp)
  target_link_libraries(${name} PRIVATE attncheck_cpu_kernel)
  set_target_properties(${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()

function(attncheck_test name)
  cmake_parse_arguments(test "" "" "SOURCES;LIBRARIES" ${ARGN})
  if(NOT ATTNCHECK_TESTS)
    return()
  endif()
  join_by_folder(sources ${name} ${test_SOURCES})
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE ${test_LIBRARIES} GTest::gtest_main)
  target_compile_definitions(${name} PRIVATE
    ATTNCHECK_SOURCE_DIR="${PROJECT_SOURCE_DIR}" ATTNCHECK_BUILD_DIR="${PROJECT_BINARY_DIR}")
  # Optimising test code doubles the time to build it, and gains nothing.
  target_compile_options(${name} PRIVATE -O0)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endfunction()
