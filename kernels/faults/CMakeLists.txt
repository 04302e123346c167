sources_in(sources . held_out)
attncheck_plugin(faults ${sources})
target_link_libraries(plugin_faults PRIVATE attncheck_cpu_kernel)
