attncheck_plugin(faults merge.cpp rope_qk.cpp
  bias_gradient.cpp empty_rows.cpp exchanges.cpp integers.cpp lse_gradient.cpp memory.cpp options.cpp plugin.cpp
  rope.cpp shards.cpp shortcuts.cpp model_sizes.cpp sinks.cpp state.cpp strides.cpp tails.cpp upstream.cpp values.cpp
  index_lists.cpp invariance.cpp latent.cpp new_keys.cpp pages.cpp quantised.cpp ragged.cpp splits.cpp)
target_link_libraries(plugin_faults PRIVATE attncheck_cpu_kernel)
