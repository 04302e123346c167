attncheck_plugin(variants
  conventions.cpp declared.cpp plugin.cpp roundings.cpp schedules.cpp sinks.cpp tensor_cores.cpp)
target_link_libraries(plugin_variants PRIVATE attncheck_cpu_kernel)
