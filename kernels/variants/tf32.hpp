#pragma once

#include <algorithm>

#include "kernels/cpu/flash.hpp"
#include "kernels/variants/narrowing.hpp"

namespace attncheck::kernels {

// Every operand of a matrix product passes through `narrow`, which leaves 16-bit values as they are.
template <float (*narrow)(float)>
class Tf32 : public Flash {
 protected:
  float as_operand(const Call& call, float value) const override {
    return narrow(Flash::as_operand(call, value));
  }

  Query load_query(const Call& call, int64_t b, int64_t h, int64_t i) const override {
    Query query = Flash::load_query(call, b, h, i);
    narrow_each(query.q);
    return query;
  }

  KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const override {
    KvHead head = Flash::load_kv_head(call, b, kv_head);
    for (int64_t n = 0; n < call.k.shape[2]; ++n) {
      narrow_each(head.k[n]);
      narrow_each(head.v[n]);
    }
    return head;
  }

  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    narrow_each(gradient.d_out);
    return gradient;
  }

 private:
  static void narrow_each(std::span<float> values) { std::ranges::transform(values, values.begin(), narrow); }
};

}  // namespace attncheck::kernels
