// A sink is one more key for each query, with a fixed score and a value of zero.
#include "kernels/cpu/flash.hpp"

namespace attncheck::kernels {

float Flash::sink(const Query& query) const { return load_element(query.call.sinks, query.h); }

void Flash::add_sink(const Query& query, Running& running) const {
  raise_max(running, sink(query));
  running.sum += exponential(sink(query) - running.max);
}

float Flash::sink_gradient(const Query& query, const QueryGradient& gradient) const {
  return -exponential(sink(query) - gradient.lse) * gradient.delta;
}

void Flash::add_to_d_sinks(const Call& call, int64_t b, int64_t h, float sum) const {
  store_element(call.d_sinks, h, b == 0 ? sum : load_element(call.d_sinks, h) + sum);
}

void Flash::backward_sinks(const Call& call) const {
  for (int64_t b = 0; b < call.q.shape[0]; ++b) {
    for (int64_t h = 0; h < call.q.shape[1]; ++h) {
      float sum = 0;
      for (int64_t i = 0; i < call.q.shape[2]; ++i) {
        if (is_padding_query(call, b, i)) continue;  // its LSE may be anything
        const Query query = place_query(call, b, h, i);
        sum += sink_gradient(query, start_gradient(query));
      }
      add_to_d_sinks(call, b, h, sum);
    }
  }
}

}  // namespace attncheck::kernels
