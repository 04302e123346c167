attncheck_plugin(variants
  conventions.cpp declared.cpp fp8.cpp plugin.cpp roundings.cpp schedules.cpp serving.cpp sinks.cpp tensor_cores.cpp)
target_link_libraries(plugin_variants PRIVATE attncheck_cpu_kernel)
