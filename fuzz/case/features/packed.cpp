// The tokens of all sequences lie end to end.
#include "fuzz/case/features/serving.hpp"

namespace attncheck {
namespace {

constexpr Index kMostSpare = 1 << 16;

bool has_packed_tokens(const Case& c) {
  return c.q_storage == Storage::kPacked || c.kv_storage == Storage::kPacked;
}

bool has_unused_keys(const Case& c) { return c.kv_storage != Storage::kDense || c.new_keys; }

class PackedQueriesFeature : public StorageFeature {
 public:
  PackedQueriesFeature()
      : StorageFeature({"packed-queries",
                        Kind::kStorage,
                        0,
                        {{"cu_seqlens_q", 0, {"q_storage"}, {"qo_indptr", "query_start_loc", "cu_seq_q"}},
                         {"max_q_len", 0, {"q_len", "max_slack"}, {"max_seqlen_q", "max_query_len"}}},
                        {FieldBuilder("q_storage", &Case::q_storage, {"dense", "packed"}).attention()},
                        {index_list("cu_seqlens_q", offsetof(attncheck_attention, cu_seqlens_q))},
                        {}}) {}

  bool is_used(const Case& c) const override { return c.q_storage == Storage::kPacked; }
  bool is_declared(const OpDeclaration& d) const override { return in_set(d.q_storages, Storage::kPacked); }
  bool is_required(const OpDeclaration& d, const Case& /*c*/) const override {
    return !in_set(d.q_storages, Storage::kDense);
  }
  void take_conventions(const OpDeclaration& d, Case& c) const override {
    if (is_required(d, c)) c.q_storage = Storage::kPacked;
  }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index /*chance*/, Case& c) const override {
    if (dice.percent(35)) c.spare_tokens = dice.log_between(1, 200);
  }
};

// It also has the fields that all storages share.
class PackedKeysFeature : public StorageFeature {
 public:
  PackedKeysFeature()
      : StorageFeature(
            {"packed-keys",
             Kind::kStorage,
             0,
             {{"cu_seqlens_k", 0, {"kv_storage"}, {"cu_seqlens_kv", "cu_seq_k"}},
              {"max_kv_len", 0, {"kv_len", "max_slack"}, {"max_seqlen_k", "max_k_len"}}},
             {FieldBuilder("kv_storage", &Case::kv_storage, {"dense", "packed", "paged"}).attention(),
              FieldBuilder("spare_tokens", &Case::spare_tokens)
                  .from(0, kMostSpare)
                  .attention(has_packed_tokens),
              FieldBuilder("max_slack", &Case::max_slack).from(0, kMostSpare).attention([](const Case& c) {
                return !c.is_dense();
              }),
              FieldBuilder("static_shapes", &Case::static_shapes).attention([](const Case& c) {
                return !c.is_dense() && !c.graph;
              }),
              FieldBuilder("unused_keys", &Case::unused_keys, {"plain", "large", "nan"})
                  .attention(has_unused_keys)},
             {index_list("cu_seqlens_k", offsetof(attncheck_attention, cu_seqlens_k))},
             {},
             {{"any_unused_keys", ATTNCHECK_ANY_UNUSED_KEYS}},
             {},
             {"new_keys"}}) {}

  bool is_used(const Case& c) const override { return c.kv_storage == Storage::kPacked; }
  bool is_declared(const OpDeclaration& d) const override { return in_set(d.kv_storages, Storage::kPacked); }
  bool is_required(const OpDeclaration& d, const Case& c) const override {
    return !in_set(d.kv_storages, Storage::kDense) && is_declared(d) && !c.is_paged();
  }
  void take_conventions(const OpDeclaration& d, Case& c) const override {
    if (is_required(d, c)) c.kv_storage = Storage::kPacked;
  }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index /*chance*/, Case& c) const override {
    if (dice.percent(35)) c.spare_tokens = dice.log_between(1, 200);
  }
};

}  // namespace

const Feature& packed_queries_feature() {
  static const PackedQueriesFeature feature;
  return feature;
}

const Feature& packed_keys_feature() {
  static const PackedKeysFeature feature;
  return feature;
}

}  // namespace attncheck
