// Attention as kernels write it: the online softmax, the merge of partial results, and the gradients.
#include <fmt/format.h>

#include <numeric>

#include "fuzz/case/feature.hpp"
#include "fuzz/probe/edit_search.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

// The pairs of a query and a key that an element sums over, and the tile of each.
using PairList = std::vector<Shape>;
using TileOf = std::function<Index(const AttentionEvidence&, const Shape& pair)>;

struct NamedTiling {
  Statement name;
  TileOf tile_of;
};

double scale_at(const Tensor<float>& scales, Index b, Index h, Index n) {
  return scales.empty() ? 1 : scales(b, h, n % scales.rows(), 0);
}

// What the inputs of an algorithm are taken from.
struct PairSite {
  const AttentionEvidence& piece;
  const Scores& scores;
  Index b, h, i, j, c;

  const AttentionProblem& p() const { return piece.problem; }
  Index kv_head() const { return h / p().group(); }
  double q_scale() const { return scale_at(p().q_scale, b, h, i); }
  double k_scale() const { return scale_at(p().k_scale, b, kv_head(), j); }
  double v_scale() const { return scale_at(p().v_scale, b, kv_head(), j); }
  double with_d_out(const auto* row) const {
    return std::inner_product(row, row + p().v.columns(), p().d_out.row(b, h, i), 0.0);
  }
};

struct PairInput {
  const char* name;
  std::function<double(const PairSite&)> at;
};

class AttentionComputations {
 public:
  AttentionComputations(const Relatives<AttentionEvidence>& relatives, size_t output,
                        const std::map<const AttentionEvidence*, BlockStarts>& blocks)
      : c_(relatives.failing.front().subject), output_(output), blocks_(blocks) {
    constexpr size_t kMostFailing = 40, kMostPassing = 8;
    for (const auto& [pieces, most] :
         {std::pair{&relatives.failing, kMostFailing}, {&relatives.passing, kMostPassing}}) {
      for (size_t n = 0; n < pieces->size(); n += 1 + pieces->size() / most) add((*pieces)[n]);
    }
  }

  std::vector<Computation> all() const {
    if (elements_.empty()) return {};
    if (is_gradient(output_)) return {gradient()};
    std::vector<Computation> online{online_softmax(Juncture::kRowSum)}, merges;
    if (!lines_at(Juncture::kStart).empty()) online.push_back(online_softmax(Juncture::kStart));
    online.push_back(from_last_tile(online.front()));
    for (const NamedTiling& parts : splittings()) add_merges(parts, merges);
    // A mistake in the loop over tiles would show without splits too.
    const bool needs_splits = c_.mesh > 1 || c_.new_keys || is_decode();
    online.insert(needs_splits ? online.begin() : online.end(), merges.begin(), merges.end());
    return online;
  }

 private:
  // Whether that is all that goes wrong, or all that the kernel takes.
  bool is_decode() const {
    return std::ranges::all_of(elements_, [&](const ResultElement& x) {
      return !x.is_faulty || pieces_[x.piece]->problem.q_len(x.at[0]) == 1;
    });
  }

  void add(const AttentionEvidence& piece) {
    const auto is_alike = [&](const Feature* feature) {
      return feature->arithmetic().lines.empty() || feature->is_used(c_) == feature->is_used(piece.subject);
    };
    if (!piece.problem.sampled_rows.empty() || !std::ranges::all_of(features(), is_alike) ||
        (!blocks_.empty() && !blocks_.contains(&piece)))
      return;
    const Tensor<uint8_t> visible = visibility(piece.problem);
    for (const size_t output :
         is_gradient(output_) ? std::vector{output_} : std::vector{kOutIndex, kLseIndex}) {
      const Tensor<float>& got = *each_output(piece.results)[output];
      const Expected& expected = *each_output(piece.expected)[output];
      for (const ResultElement& element : some_elements(
               pieces_.size(), output, marks_of(piece.subject, output, got, expected), got, expected)) {
        PairList pairs = pairs_of(element, piece.problem, visible, got.shape());
        if (pairs.empty()) continue;
        elements_.push_back(element);
        pairs_.push_back(std::move(pairs));
      }
    }
    pieces_.push_back(&piece);
    scores_.push_back(scores_of(piece.problem));
  }

  static PairList pairs_of(const ResultElement& element, const AttentionProblem& p,
                           const Tensor<uint8_t>& visible, const Shape& shape) {
    const Dims& dims = kOutputs[element.output].dims;
    const auto has = [&](Dim dim, Index n) {
      const size_t axis = std::ranges::find(dims, dim) - dims.begin();
      return axis == dims.size() || shape[axis] == 1 || element.at[axis] == n;
    };
    PairList pairs;
    for_each_row(visible.shape(), [&](Index b, Index h, Index i) {
      if (!has(Dim::kBatch, b) || !has(Dim::kHeads, h) || !has(Dim::kKvHeads, h / p.group()) ||
          !has(Dim::kQueries, i) || i >= p.q_len(b))
        return;
      if (dims == kForEachHead) return pairs.push_back({b, h, i, 0});
      for (Index j = 0; j < visible.columns(); ++j) {
        if (has(Dim::kKeys, j) && visible(b, h, i, j) != 0) pairs.push_back({b, h, i, j});
      }
    });
    return pairs;
  }

  std::string lines_at(Juncture juncture) const {
    std::string text;
    for (const Feature* feature : features()) {
      for (const auto& [own, line] : feature->arithmetic().lines)
        text += own == juncture && feature->is_used(c_) ? line : "";
    }
    return text;
  }

  std::string score_lines() const {
    const char* const scales = c_.scales == Scales::kNone            ? ""
                               : pieces_[0]->problem.q_scale.empty() ? " * k_scale"
                                                                     : " * q_scale * k_scale";
    return fmt::format("score = qk{} * scale; {}", scales, lines_at(Juncture::kScore));
  }

  // Those of both passes.
  std::vector<PairInput> shared_inputs() const {
    using At = const PairSite&;
    std::vector<PairInput> inputs{{"scale", [](At x) { return x.p().scale; }},
                                  {"default_scale", [](At x) { return x.piece.subject.default_scale(); }},
                                  {"head_dim", [](At x) { return x.p().q.columns(); }},
                                  {"kv_len", [](At x) { return x.p().kv_len(x.b); }}};
    if (c_.scales != Scales::kNone) {
      inputs.insert(inputs.end(), {{"k_scale", &PairSite::k_scale}, {"v_scale", &PairSite::v_scale}});
      if (!pieces_[0]->problem.q_scale.empty()) inputs.push_back({"q_scale", &PairSite::q_scale});
    }
    for (const Feature* feature : features()) {
      for (const PairNumber& number :
           feature->is_used(c_) ? feature->arithmetic().inputs : std::vector<PairNumber>())
        inputs.push_back({number.name, [at = number.at](At x) { return at(x.p(), {x.b, x.h, x.i, x.j}); }});
    }
    return inputs;
  }

  static double product_of_codes(const PairSite& x) {
    const float* const q = x.p().q.row(x.b, x.h, x.i);
    return std::inner_product(q, q + x.p().q.columns(), x.p().k.row(x.b, x.kv_head(), x.j), 0.0, std::plus{},
                              std::multiplies<double>{}) /
           (x.q_scale() * x.k_scale());
  }

  PairSite site(size_t element, const Shape& pair) const {
    const ResultElement& x = elements_[element];
    return {*pieces_[x.piece], scores_[x.piece], pair[0], pair[1], pair[2], pair[3], x.at[3]};
  }

  Computation computation_of(std::string text, const std::vector<PairInput>& inputs,
                             const std::vector<NamedTiling>& tilings) const {
    Computation computation{std::move(text), {}, {}, elements_};
    for (const PairInput& input : inputs) computation.inputs.emplace_back(input.name);
    for (const NamedTiling& tiling : tilings) computation.variants.push_back({tiling.name});
    for (size_t n = 0; n < elements_.size(); ++n) {
      const PairList& pairs = pairs_[n];
      Numbering& numbers = computation.numbers.emplace_back(inputs.size());
      for (size_t input = 0; input < inputs.size(); ++input) {
        for (const Shape& pair : pairs) numbers[input].push_back(inputs[input].at(site(n, pair)));
      }
      for (size_t tiling = 0; tiling < tilings.size(); ++tiling) {
        const auto tile_of =
            std::bind_front(tilings[tiling].tile_of, std::cref(*pieces_[elements_[n].piece]));
        std::vector<size_t>& ends = computation.variants[tiling].tile_ends.emplace_back();
        for (size_t end = 1; end <= pairs.size(); ++end) {
          if (end == pairs.size() || tile_of(pairs[end]) != tile_of(pairs[end - 1])) ends.push_back(end);
        }
      }
    }
    return computation;
  }

  // Along that axis of a pair.
  static std::vector<NamedTiling> tilings_along(size_t axis, StatementId id) {
    std::vector<NamedTiling> list;
    for (Index tile = 512; tile >= 16; tile /= 2) {
      list.push_back({{id, Statement("tiles-of"_id, tile, axis == 3 ? "keys" : "queries")},
                      [=](const AttentionEvidence& piece, const Shape& pair) {
                        return (pair[0] * piece.problem.q.heads() + pair[1]) << 24 | pair[axis] / tile;
                      }});
    }
    return list;
  }

  static NamedTiling untiled(StatementId id) {
    return {id, [](const AttentionEvidence&, const Shape&) { return Index{0}; }};
  }

  static NamedTiling earlier_and_own_keys(StatementId id) {
    return {{id, Statement("earlier-and-own-keys"_id)},
            [](const AttentionEvidence& piece, const Shape& pair) {
              return pair[3] < piece.problem.kv_len(pair[0]) - piece.problem.q_len(pair[0]) ? 0 : 1;
            }};
  }

  NamedTiling measured_blocks(StatementId id) const {
    return {{id, Statement("blocks-of-keys"_id)}, [this](const AttentionEvidence& piece, const Shape& pair) {
              return *std::prev(blocks_.at(&piece)[pair[0]].upper_bound(pair[3]));
            }};
  }

  // What joins the row sum does so at that juncture.
  Computation online_softmax(Juncture joining) const {
    std::vector<PairInput> inputs = shared_inputs();
    inputs.insert(inputs.end(), {{"qk", product_of_codes}, {"v", [](const PairSite& x) {
                                                              return x.p().v(x.b, x.kv_head(), x.j, x.c) /
                                                                     x.v_scale();
                                                            }}});
    std::vector<NamedTiling> tilings = tilings_along(3, "in-online-softmax-over"_id);
    tilings.insert(tilings.begin(), untiled("in-online-softmax"_id));
    tilings.push_back(earlier_and_own_keys("in-online-softmax-over"_id));
    if (!blocks_.empty()) tilings = {measured_blocks("in-online-softmax-over"_id)};
    const bool at_start = joining == Juncture::kStart;
    return computation_of(
        fmt::format(
            "{} acc = 0; {{ {} new_max = max(row_max, largest(score)); rescale = exp(row_max - new_max); "
            "p = exp(score - new_max); row_sum = row_sum * rescale + sum(p); "
            "acc = acc * rescale + sum(p * v{}); row_max = new_max; }} {} "
            "out = acc / row_sum; lse = row_max + log(row_sum); {}",
            at_start ? lines_at(joining) : "row_max = minus_inf; row_sum = 0;", score_lines(),
            c_.scales == Scales::kToken ? " * v_scale" : "",
            (at_start ? "" : lines_at(joining)) +
                (c_.scales == Scales::kNone || c_.scales == Scales::kToken ? "" : "acc = acc * v_scale;"),
            lse_base_line()),
        inputs, tilings);
  }

  // FlashAttention's order.
  static Computation from_last_tile(Computation computation) {
    for (Numbering& numbers : computation.numbers) std::ranges::for_each(numbers, std::ranges::reverse);
    for (Computation::Variant& variant : computation.variants) {
      variant.name = {"last-tile-first"_id, variant.name};
      for (std::vector<size_t>& ends : variant.tile_ends) {
        const size_t count = ends.back();
        ends.pop_back();
        std::ranges::reverse(ends);
        for (size_t& end : ends) end = count - end;
        ends.push_back(count);
      }
    }
    return computation;
  }

  const char* lse_base_line() const {
    return pieces_[0]->conventions.lse_in_base_2 ? "lse = lse * log2e;" : "";
  }

  std::vector<NamedTiling> splittings() const {
    using Piece = const AttentionEvidence&;
    if (!blocks_.empty()) return {measured_blocks("in-merge-of"_id)};
    if (c_.mesh > 1) {
      return {{{"in-merge-of"_id, Statement("shards"_id)}, [](Piece piece, const Shape& pair) {
                 const Case& c = piece.subject;
                 const auto rank = [&](Index token, Index length) {
                   return ShardPlan(length, c.mesh, 1, c.shard_order).locate(token).rank;
                 };
                 return (rank(pair[2], c.q_len) - rank(pair[3], c.kv_len) + c.mesh) % c.mesh;
               }}};
    }
    std::vector<NamedTiling> list = tilings_along(3, "in-merge-of"_id);
    list.push_back(earlier_and_own_keys("in-merge-of"_id));
    for (const Index splits : is_decode() ? std::vector<Index>{2, 4, 8, 16} : std::vector<Index>()) {
      for (const Index tile : {16, 32, 64}) {
        list.push_back(
            {{"in-merge-of"_id, Statement("blocks-of-keys"_id)}, [=](Piece piece, const Shape& pair) {
               return pair[3] / round_up(ceil_div(piece.problem.kv_len(pair[0]), splits), tile);
             }});
      }
    }
    return list;
  }

  // The terms are the parts' own results.
  void add_merges(const NamedTiling& parts, std::vector<Computation>& computations) const {
    constexpr std::string_view kParts =
        "part_out = part_acc / part_sum; part_lse = part_max + log(part_sum);";
    std::vector<PairInput> inputs = shared_inputs();
    Computation computation{"", {"part_max", "part_sum", "part_acc"}, {{parts.name}}, elements_};
    for (const PairInput& input : inputs) computation.inputs.emplace_back(input.name);
    for (size_t n = 0; n < elements_.size(); ++n) {
      std::map<Index, std::array<double, 3>> sums;
      for (const Shape& pair : pairs_[n]) {
        const PairSite x = site(n, pair);
        auto& [top, sum, acc] =
            sums.try_emplace(parts.tile_of(x.piece, pair), std::array{-kInfinity, 0.0, 0.0}).first->second;
        const double score = x.scores.whole(x.b, x.h, x.i, x.j),
                     rescale = std::exp(std::min(0.0, top - score));
        top = std::max(top, score);
        sum = sum * rescale + std::exp(score - top);
        acc = acc * rescale + std::exp(score - top) * x.p().v(x.b, x.kv_head(), x.j, x.c);
      }
      // One part needs no merge.
      if (sums.size() == 1 && elements_[n].is_faulty && elements_[n].piece == 0) return;
      Numbering& numbers = computation.numbers.emplace_back(computation.inputs.size());
      for (const auto& [part, own] : sums) {
        const auto& [top, sum, acc] = own;
        auto column = numbers.begin();
        for (const double value : {top, sum, acc}) column++->push_back(value);
        for (const PairInput& input : inputs) column++->push_back(input.at(site(n, pairs_[n].front())));
      }
      computation.variants[0].tile_ends.push_back({sums.size()});
    }
    for (const char* const weighing : {"row_max = largest(part_lse); weight = exp(part_lse - row_max); "
                                       "row_sum = sum(weight); acc = sum(weight * part_out);",
                                       "row_max = largest(part_max); weight = exp(part_max - row_max); "
                                       "row_sum = sum(weight * part_sum); acc = sum(weight * part_acc);"}) {
      computation.text = fmt::format("{{ {} {} {} out = acc / row_sum; lse = row_max + log(row_sum); {} }}",
                                     kParts, weighing, lines_at(Juncture::kRowSum), lse_base_line());
      computations.push_back(computation);
    }
    for (std::vector<size_t>& ends : computation.variants[0].tile_ends) {
      ends.resize(ends.front());
      std::iota(ends.begin(), ends.end(), 1);
    }
    computation.text = fmt::format(
        "lse = minus_inf; out = 0; {{ {} new_lse = log(exp(lse) + exp(largest(part_lse))); "
        "out = out * exp(lse - new_lse) + sum(part_out * exp(part_lse - new_lse)); lse = new_lse; }}",
        kParts);
    computations.push_back(computation);
    computation.text = fmt::format(
        "row_max = minus_inf; row_sum = 0; acc = 0; {{ {} new_max = max(row_max, largest(part_lse)); rescale "
        "= exp(row_max - new_max); "
        "weight = exp(part_lse - new_max); row_sum = row_sum * rescale + sum(weight); acc = acc * rescale + "
        "sum(weight * part_out); row_max = new_max; }} "
        "{} out = acc / row_sum; lse = row_max + log(row_sum); {}",
        kParts, lines_at(Juncture::kRowSum), lse_base_line());
    computations.push_back(std::move(computation));
  }

  Computation gradient() const {
    using At = const PairSite&;
    std::vector<PairInput> inputs = shared_inputs();
    inputs.insert(
        inputs.end(),
        {{"lse", [](At x) { return x.scores.lse(x.b, x.h, x.i, 0); }},
         {"delta", [](At x) { return x.with_d_out(x.piece.expected.out.exact.row(x.b, x.h, x.i)); }},
         {"group", [](At x) { return x.p().group(); }}});
    const bool of_queries = has_query_rows(output_);
    std::vector<NamedTiling> tilings = tilings_along(of_queries ? 3 : 2, "in-gradient-over"_id);
    if (!of_queries)
      tilings.insert(tilings.begin(), {{"in-gradient-over"_id, "heads"},
                                       [](const AttentionEvidence&, const Shape& pair) { return pair[1]; }});
    tilings.insert(tilings.begin(), untiled("in-gradient"_id));
    const char* const name = kOutputNames[output_];
    if (kOutputs[output_].dims == kForEachHead)
      return computation_of(
          fmt::format("{0} = 0; {{ {1} {2} }}", name, "row_delta = delta;" + lines_at(Juncture::kDelta),
                      lines_at(Juncture::kOwnGradient)),
          inputs, tilings);
    inputs.insert(inputs.end(),
                  {{"qk", product_of_codes},
                   {"dp", [](At x) { return x.with_d_out(x.p().v.row(x.b, x.kv_head(), x.j)); }}});
    const auto channel = [](const Tensor<float>& tensor, Index b, Index h, Index n, Index c) {
      return c < tensor.columns() ? tensor(b, h, n, c) : 0;
    };
    if (output_ != kDbiasIndex) {
      inputs.insert(inputs.end(), {{"q", [=](At x) { return channel(x.p().q, x.b, x.h, x.i, x.c); }},
                                   {"k", [=](At x) { return channel(x.p().k, x.b, x.kv_head(), x.j, x.c); }},
                                   {"do", [=](At x) { return channel(x.p().d_out, x.b, x.h, x.i, x.c); }}});
    }
    const std::string delta_lines = lines_at(Juncture::kDelta);
    const std::string ds = delta_lines.empty()
                               ? "ds = p * (dp - delta);"
                               : fmt::format("row_delta = delta; {} ds = p * (dp - row_delta);", delta_lines);
    const std::string sum =
        output_ == kDvIndex ? "dv = dv + sum(p * do); }"
        : output_ == kDbiasIndex
            ? ds + "dbias = dbias + sum(ds); }"
            : fmt::format("{1} {2} {0} = {0} + sum(ds * {3}); }} {0} = {0} * scale;", name, ds,
                          lines_at(Juncture::kScoreGradient), of_queries ? "k" : "q");
    return computation_of(fmt::format("{} = 0; {{ {} p = exp(score - lse); {}", name, score_lines(), sum),
                          inputs, tilings);
  }

  const Case& c_;
  size_t output_;
  const std::map<const AttentionEvidence*, BlockStarts>& blocks_;
  std::vector<const AttentionEvidence*> pieces_;
  std::vector<Scores> scores_;
  std::vector<ResultElement> elements_;
  std::vector<PairList> pairs_;  // for each element
};

}  // namespace

Diagnosis edit_of_attention(const Relatives<AttentionEvidence>& relatives, size_t output, Slip last,
                            const std::map<const AttentionEvidence*, BlockStarts>& blocks) {
  return fitting_edit(AttentionComputations(relatives, output, blocks).all(), last);
}

}  // namespace attncheck
