sources_in(sources .)
attncheck_plugin(variants ${sources})
target_link_libraries(plugin_variants PRIVATE attncheck_cpu_kernel)
