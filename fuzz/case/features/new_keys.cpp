// Each sequence's last keys, one for each query, come apart from the cache. A kernel may append them to it.
#include "fuzz/case/features/lengths.hpp"
#include "fuzz/case/features/serving.hpp"

namespace attncheck {
namespace {

Operand new_tokens(const char* name, Dim channels, size_t place) {
  return OperandBuilder(name, {Dim::kBatch, Dim::kKvHeads, Dim::kQueries, channels}, place, &Case::dtype)
      .laid_out(nullptr);
}

bool has_a_key_for_each_query(const Case& c) {
  return std::ranges::equal(q_lengths(c), kv_lengths(c), std::less_equal{});
}

// One chunk's new keys are in the cache for the next, and only codes are the same there.
bool may_be_inexact(const Case& c) { return c.new_keys && c.kv_dtype && c.invariance != Invariance::kChunks; }

class NewKeysFeature : public StorageFeature {
 public:
  NewKeysFeature()
      : StorageFeature(
            {"new_keys",
             Kind::kStorage,
             ATTNCHECK_NEW_KEYS,
             {{"k_new", ATTNCHECK_NEW_KEYS, {"new_keys"}, {"k_extend"}, "v_new"},
              {"v_new", ATTNCHECK_NEW_KEYS, {"new_keys"}, {"v_extend"}, "k_new"}},
             {FieldBuilder("new_keys", &Case::new_keys).attention(),
              FieldBuilder("appends", &Case::appends).attention([](const Case& c) { return c.new_keys; }),
              FieldBuilder("new_values", &Case::new_values, {"codes", "between", "beyond"})
                  .attention(may_be_inexact)},
             {new_tokens("k_new", Dim::kChannels, offsetof(attncheck_attention, k_new)),
              new_tokens("v_new", Dim::kValueChannels, offsetof(attncheck_attention, v_new))},
             {},
             {{"appends", ATTNCHECK_APPENDS}},
             {},
             {"backward", "mesh", "q_dtype"}}) {}

  bool is_used(const Case& c) const override { return c.new_keys; }

  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    return !d.has(bits) ? "new_keys" : c.appends != d.has(ATTNCHECK_APPENDS) ? "appends" : nullptr;
  }

  void take_conventions(const OpDeclaration& d, Case& c) const override {
    if (c.new_keys) c.appends = d.has(ATTNCHECK_APPENDS);
  }

  const char* contradiction(const Case& c) const override {
    if (c.appends && c.new_keys && c.scales == Scales::kToken) return "new keys bring no scales to append";
    return c.new_keys && !has_a_key_for_each_query(c)
               ? "with new_keys, no sequence may have more queries than keys"
               : nullptr;
  }

  void draw(Dice& dice, const OpDeclaration& d, Index chance, Case& c) const override {
    // A kernel that takes little else is there for them.
    const bool is_its_purpose = std::has_single_bit(d.kv_storages);
    c.appends = d.has(ATTNCHECK_APPENDS);
    c.new_keys = c.new_keys || (dice.percent(is_its_purpose || c.appends ? 70
                                             : c.q_len == 1              ? chance
                                                                         : chance / 2) &&
                                !c.backward && c.mesh == 1 && c.kv_storage != Storage::kPacked &&
                                !c.key_indices && has_a_key_for_each_query(c));
    c.new_values =
        dice.weighted<NewValues>({{2, NewValues::kCodes}, {2, NewValues::kBetween}, {1, NewValues::kBeyond}});
  }

  Mistakes mistakes(const Case& /*c*/) const override {
    const auto drop = [](AttentionProblem& p) {
      p.mask = visibility(p);
      for_each_row(p.mask.shape(), [&](Index b, Index h, Index i) {
        std::fill_n(p.mask.row(b, h, i) + p.kv_len(b) - p.q_len(b), p.q_len(b), 0);
      });
    };
    return {{"new-keys-ignored"_id, drop}};
  }
};

}  // namespace

const Feature& new_keys_feature() {
  static const NewKeysFeature feature;
  return feature;
}

}  // namespace attncheck
