add_library(attncheck_plugin_header INTERFACE)
target_include_directories(attncheck_plugin_header INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/include)

attncheck_library(attncheck_kernel_common
  common/publish.cpp sharded/all_gather.cpp sharded/exchange.cpp sharded/mesh.cpp sharded/ring.cpp
  sharded/split.cpp sharded/ulysses.cpp)
target_link_libraries(attncheck_kernel_common PUBLIC attncheck_plugin_header)

attncheck_library(attncheck_cpu_kernel cpu/merge.cpp cpu/rope_qk.cpp
  cpu/flash_backward.cpp cpu/flash_forward.cpp cpu/flash_memory.cpp cpu/flash_scores.cpp
  cpu/flash_sinks.cpp cpu/flash_bias_gradient.cpp cpu/host_mover.cpp cpu/rope.cpp
  cpu/serving.cpp cpu/serving_plan.cpp cpu/serving_tokens.cpp)
target_link_libraries(attncheck_cpu_kernel PUBLIC attncheck_kernel_common)
target_compile_options(attncheck_cpu_kernel PRIVATE -fopenmp-simd)
# Seen together, the small virtual steps are inlined wherever no fault has replaced them.
set_target_properties(attncheck_cpu_kernel PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(cpu/flash_backward.cpp cpu/flash_forward.cpp cpu/flash_memory.cpp cpu/flash_scores.cpp
  cpu/flash_sinks.cpp cpu/flash_bias_gradient.cpp PROPERTIES UNITY_GROUP flash)
set_source_files_properties(cpu/serving.cpp cpu/serving_plan.cpp cpu/serving_tokens.cpp PROPERTIES UNITY_GROUP serving)

# Vector types have no portable fma. This comes first, so that these files are not joined with the others.
set_source_files_properties(cpu/vector/products.cpp cpu/vector/vector_flash.cpp
  PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
attncheck_plugin(cpu cpu/plugin.cpp cpu/vector/panel.cpp cpu/vector/products.cpp cpu/vector/query_block.cpp
  cpu/vector/vector_flash.cpp cpu/vector/vector_rope.cpp)
target_link_libraries(plugin_cpu PRIVATE attncheck_cpu_kernel)

add_subdirectory(faults)
add_subdirectory(variants)
if(ATTNCHECK_HAS_CUDA)
  add_subdirectory(cuda)
endif()
