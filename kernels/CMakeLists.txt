add_library(attncheck_plugin_header INTERFACE)
target_include_directories(attncheck_plugin_header INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/include)

attncheck_library(attncheck_kernel_common common/publish.cpp sharded/all_gather.cpp)
target_link_libraries(attncheck_kernel_common PUBLIC attncheck_plugin_header)

if(ATTNCHECK_HAS_CUDA)
  add_subdirectory(cuda)
endif()
