// A mask or a bias has one row for all queries, as a key-padding mask does.
#include "fuzz/case/draws.hpp"
#include "fuzz/case/features/serving.hpp"

namespace attncheck {
namespace {

bool has_pairs(const Case& c) { return c.mask != Mask::kNone || c.bias != Bias::kNone; }

class SharedRowsFeature : public StorageFeature {
 public:
  SharedRowsFeature()
      : StorageFeature({"shared_rows",
                        Kind::kStorage,
                        ATTNCHECK_SHARED_ROWS,
                        {},
                        {FieldBuilder("shared_rows", &Case::shared_rows).attention(has_pairs)},
                        {},
                        {},
                        {},
                        {},
                        {"dbias"}}) {}

  bool is_used(const Case& c) const override { return c.shared_rows; }
  bool is_declared(const OpDeclaration& d) const override {
    return d.has(bits) && d.has(ATTNCHECK_MASK | ATTNCHECK_BIAS);
  }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index /*chance*/, Case& c) const override {
    c.shared_rows = has_pairs(c) && !c.dbias && dice.percent(25);
    if (c.shared_rows && dice.percent(60)) c.mask_axes = c.bias_axes = Axes::kBatch;
  }

  void build(const Case& /*c*/, AttentionProblem& p) const override {
    repeat_for_view(p.mask, View::kBroadcastRows);
    repeat_for_view(p.bias, View::kBroadcastRows);
  }
};

}  // namespace

const Feature& shared_rows_feature() {
  static const SharedRowsFeature feature;
  return feature;
}

}  // namespace attncheck
