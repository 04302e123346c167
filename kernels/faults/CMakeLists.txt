sources_in(sources . rare)
attncheck_plugin(faults ${sources})
target_link_libraries(plugin_faults PRIVATE attncheck_cpu_kernel)
