attncheck_plugin(faults plugin.cpp upstream.cpp)
target_link_libraries(plugin_faults PRIVATE attncheck_cpu_kernel)
