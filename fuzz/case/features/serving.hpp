// What the features of serving calls share. They change how a problem's tensors are held, and no equation.
#pragma once

#include "fuzz/case/feature.hpp"

namespace attncheck {

class StorageFeature : public Feature {
 public:
  using Feature::Feature;

  void build(const Case& /*c*/, AttentionProblem& /*problem*/) const override {}
  void vary(Priming /*priming*/, Case& /*c*/) const override {}
  Mistakes mistakes(const Case& /*c*/) const override { return {}; }
};

// A list of indices that fuzz/storage/ makes.
inline Operand index_list(const char* name, size_t place) {
  return OperandBuilder(name, {Dim::kNone, Dim::kNone, Dim::kNone, Dim::kBatch}, place, DType::kInt32);
}

inline Operand index_table(const char* name, size_t place) {
  return OperandBuilder(name, {Dim::kNone, Dim::kNone, Dim::kBatch, Dim::kKeys}, place, DType::kInt32);
}

// A broadcast needs equal stored values along its axis, and a pool has its own way to lie far.
inline bool suits_storage(const Case& c, View Case::*member) {
  const View view = c.*member;
  const bool of_keys = member == &Case::k_view || member == &Case::v_view;
  const bool of_queries = member == &Case::q_view || member == &Case::do_view;
  if (member == &Case::v_view && (c.v_in_k || c.kv_pool != KvPool::kSeparate)) return view == View::kDense;
  if (of_keys && c.is_paged() && view == View::kFar) return false;
  const bool is_copied = of_keys ? c.kv_storage != Storage::kDense || c.kv_dtype || c.new_keys || c.v_in_k
                                 : of_queries && (c.q_storage != Storage::kDense || c.q_dtype);
  const bool zeroes_rows = member == &Case::do_view && c.q_lens != QLens::kNone;
  return !is_broadcast(view) || !(is_copied || zeroes_rows);
}

}  // namespace attncheck
