// Two promises that take several calls to check, which fuzz/worker/ and fuzz/runner/ make.
#include "fuzz/case/features/serving.hpp"

namespace attncheck {
namespace {

// A row has the same bits on other pages, alone, and in chunks.
class InvarianceFeature : public StorageFeature {
 public:
  InvarianceFeature()
      : StorageFeature({"invariant",
                        Kind::kStorage,
                        ATTNCHECK_INVARIANT,
                        {},
                        {FieldBuilder("invariance", &Case::invariance, {"none", "pages", "alone", "chunks"})
                             .attention()},
                        {},
                        {},
                        {},
                        {},
                        {"mesh"}}) {}

  bool is_used(const Case& c) const override { return c.invariance != Invariance::kNone; }

  void draw(Dice& dice, const OpDeclaration& d, Index chance, Case& c) const override {
    if (c.mesh > 1 || !dice.percent(std::max<Index>(chance, 15))) return;
    c.invariance =
        dice.weighted<Invariance>({{c.is_dense() ? 0 : 2, Invariance::kPages},
                                   {4, Invariance::kAlone},
                                   {c.q_len > 1 && d.has(ATTNCHECK_CROSS) ? 3 : 0, Invariance::kChunks}});
  }
};

// The call is captured on other values, lengths and pages, and then replayed.
class GraphFeature : public StorageFeature {
 public:
  GraphFeature()
      : StorageFeature({"graph",
                        Kind::kStorage,
                        ATTNCHECK_GRAPH,
                        {},
                        {FieldBuilder("graph", &Case::graph).attention()},
                        {},
                        {},
                        {},
                        {},
                        {"backward", "mesh"}}) {}

  bool is_used(const Case& c) const override { return c.graph; }

  const char* contradiction(const Case& c) const override {
    return c.graph && c.is_paged() && c.page_table >= Pages::kHigh
               ? "a graph's pages cannot lie far into the pool"
               : nullptr;
  }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index chance, Case& c) const override {
    c.graph = c.page_table < Pages::kHigh && !c.backward && c.mesh == 1 &&
              dice.percent(std::max<Index>(chance / 2, 6));
  }
};

}  // namespace

const Feature& invariance_feature() {
  static const InvarianceFeature feature;
  return feature;
}

const Feature& graph_feature() {
  static const GraphFeature feature;
  return feature;
}

}  // namespace attncheck
