// V is the first channels of K, as in the cache of multi-head latent attention.
#include "fuzz/case/features/serving.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

class VInKFeature : public StorageFeature {
 public:
  VInKFeature()
      : StorageFeature({"v_in_k",
                        Kind::kStorage,
                        ATTNCHECK_V_IN_K,
                        {},
                        {FieldBuilder("v_in_k", &Case::v_in_k).attention()},
                        {},
                        {}}) {}

  bool is_used(const Case& c) const override { return c.v_in_k; }
  bool is_required(const OpDeclaration& d, const Case& /*c*/) const override { return d.has(bits); }

  const char* contradiction(const Case& c) const override {
    return c.v_in_k && c.v_head_dim > c.head_dim ? "with v_in_k, v_head_dim cannot exceed head_dim" : nullptr;
  }

  void draw(Dice& /*dice*/, const OpDeclaration& d, Index /*chance*/, Case& c) const override {
    c.v_in_k = true;
    if (c.v_head_dim > c.head_dim) c.v_head_dim = d.v_head_dims.at_most(c.head_dim).value_or(c.v_head_dim);
  }

  void adjust_values(const Case& /*c*/, AttentionProblem& p) const override {
    parallel_rows(p.v.shape(), [&](Index b, Index h, Index n) {
      std::copy_n(p.k.row(b, h, n), p.v.columns(), p.v.row(b, h, n));
    });
    p.v_scale = p.k_scale;
  }

  Mistakes mistakes(const Case& c) const override {
    const auto take_last = [](AttentionProblem& p) {
      for_each_row(p.v.shape(), [&](Index b, Index h, Index n) {
        std::copy_n(p.k.row(b, h, n) + p.k.columns() - p.v.columns(), p.v.columns(), p.v.row(b, h, n));
      });
    };
    const auto score_on_v_alone = [](AttentionProblem& p) {
      for_each_row(p.q.shape(), [&](Index b, Index h, Index i) {
        std::fill(p.q.row(b, h, i) + p.v.columns(), p.q.row(b, h, i) + p.q.columns(), 0.0F);
      });
    };
    const bool has_more = c.v_head_dim < c.head_dim;
    return {{"v-from-last-channels"_id, take_last, has_more},
            {"scores-on-v-channels"_id, score_on_v_alone, has_more}};
  }
};

}  // namespace

const Feature& v_in_k_feature() {
  static const VInKFeature feature;
  return feature;
}

}  // namespace attncheck
