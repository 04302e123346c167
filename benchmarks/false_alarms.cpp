// Counts the false alarms of assert_attention's check on the correct variants.
//
//     cmake --build build --target false_alarms && build/false_alarms CALLS [FIRST_CALL [VARIANT]]
//
// The calls take the variants in turn. Their cases come from the fuzzer, with every family and feature. One
// in 25 is stretched to a long sum, and two in three get inputs that make roundings depend on each other.
#include <fmt/format.h>

#include <cmath>
#include <map>
#include <random>

#include "fuzz/case/case_file.hpp"
#include "fuzz/case/json_text.hpp"
#include "fuzz/generate/generator.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/protocol/errors.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {
namespace {

using Random = std::mt19937_64;

Index below(Random& random, Index limit) {
  return static_cast<Index>(random() % static_cast<uint64_t>(limit));
}

template <class Value>
void fill(Tensor<float>& tensor, const Value& value) {
  const Tensor<float> before = tensor;
  for_each_row(tensor.shape(), [&](Index b, Index h, Index i) {
    for (Index c = 0; c < tensor.columns(); ++c) tensor(b, h, i, c) = value(before, b, h, i, c);
  });
}

void copy_channels(Tensor<float>& to, const Tensor<float>& from) {
  fill(to, [&](auto&, Index b, Index h, Index i, Index c) { return from(b, h, i, c % from.columns()); });
}

// A text of a few tokens, in runs or in turn.
void repeat_tokens(AttentionProblem& p, Random& random) {
  const Index vocabulary = Index{1} << below(random, 6), run = Index{1} << below(random, 3) * 5;
  for (Tensor<float>* tensor : {&p.q, &p.k, &p.v, &p.d_out})
    fill(*tensor,
         [&](auto& old, Index b, Index h, Index i, Index c) { return old(b, h, i / run % vocabulary, c); });
}

// Scores that differ by about one rounding of a weight, or far less.
void flatten_scores(AttentionProblem& p, Random& random) {
  const float factor = std::ldexp(1.0F, -static_cast<int>(3 + below(random, 12)));
  for (float& value : p.q.values()) value *= factor;
}

// The rounding errors then follow V.
void flatten_with_v_as_k(AttentionProblem& p, Random& random) {
  flatten_scores(p, random);
  copy_channels(p.v, p.k);
  copy_channels(p.d_out, p.q);
}

void keep_one_direction(AttentionProblem& p, Random& random) {
  for (Tensor<float>* tensor : {&p.q, &p.k, &p.v, &p.d_out}) {
    fill(*tensor, [&](auto& old, Index b, Index h, Index i, Index c) {
      return std::clamp(old(b, h, i, 0), -4.0F, 4.0F) * old(b, h, 0, c) / 4;
    });
  }
  if (below(random, 2) == 0) flatten_with_v_as_k(p, random);
}

// Running sums that grow large, and then cancel.
void turn_halfway(AttentionProblem& p, Random& random) {
  for (Tensor<float>* tensor : {&p.v, &p.d_out}) {
    fill(*tensor, [&](auto& old, Index b, Index h, Index i, Index c) {
      return old(b, h, i, c) / 8 + (2 * i < old.rows() ? 1.0F : -1.0F);
    });
  }
  if (below(random, 2) == 0) flatten_scores(p, random);
}

// As in real models, all tokens have much in common.
void add_means(AttentionProblem& p, Random& /*random*/) {
  for (Tensor<float>* tensor : {&p.q, &p.k, &p.v, &p.d_out})
    fill(*tensor, [&](auto& old, Index b, Index h, Index i, Index c) {
      return old(b, h, i, c) / 8 + old(b, h, 0, c) / 2;
    });
}

struct Twist {
  const char* name;
  void (*apply)(AttentionProblem&, Random&);
};

constexpr std::array<Twist, 6> kTwists{{{"repeated tokens", repeat_tokens},
                                        {"nearly flat scores", flatten_scores},
                                        {"nearly flat, V = K, dO = Q", flatten_with_v_as_k},
                                        {"rank one", keep_one_direction},
                                        {"V and dO turn halfway", turn_halfway},
                                        {"large means", add_means}}};

// To between 2,048 and 131,072 keys, or queries.
void stretch(Case& c, Random& random) {
  const Index length =
      (Index{2048} << std::min(below(random, 7), below(random, 9))) - below(random, 2) * below(random, 100);
  c.batch = 1;
  c.kv_heads = 1;
  c.heads = std::min<Index>(c.heads, 2);
  if (c.backward && below(random, 2) == 0) {
    c.q_len = length;
    c.kv_len = std::min<Index>(c.kv_len, 2 + 16384 / length);
  } else {
    c.kv_len = length;
    c.q_len = std::min<Index>(c.q_len, 1 + 8192 / length);
  }
  if (length > 16384) c.head_dim = c.v_head_dim = std::min<Index>(c.head_dim, 16);
}

struct Counts {
  Index calls = 0, long_calls = 0, inconclusive = 0, alarms = 0;
};

struct Variant {
  explicit Variant(const std::string& name)
      : runner({ATTNCHECK_PLUGINS "variants.so", name}, false),
        scope{runner.declaration(),
              parse_conditions({"op=attention", "batch=1..2", "heads=1..4", "q_len=1..48", "kv_len=1..300",
                                "head_dim=1..128", "mesh=1..4"})} {}
  Runner runner;
  Scope scope;
};

// Returns false if the variant does not take the call.
bool make_call(Variant& variant, uint64_t index, std::map<std::string, Counts>& table) {
  Random random(index);
  std::optional<Case> c = generate_case(variant.scope, 1, index);
  if (!c) return false;
  const bool is_long = below(random, 25) == 0;
  if (is_long) stretch(*c, random);
  const auto twist = static_cast<size_t>(below(random, 9));
  const bool twisted = twist < kTwists.size();
  if (twisted) c->masked_keys = MaskedKeys::kPlain;
  if (twisted && below(random, 2) == 0) c->values = Values::kNormal;
  for (const auto view : kViewMembers) (*c).*view = View::kDense;
  c->judged_rows.reset();
  if (contradiction(*c) != nullptr || undeclared_field(variant.scope.declaration, *c) != nullptr)
    return false;

  AttentionProblem p = build_attention(*c);
  if (twisted) kTwists[twist].apply(p, random);
  for (Tensor<float>* tensor : {&p.q, &p.k, &p.v, &p.d_out}) round_in_place(p.dtype, tensor->values());
  const Results results = variant.runner.attention(*c, p).results;
  const Verdict verdict =
      judge_attention(p, expect_probable(p, variant.runner.conventions(), results), results);

  const std::string inputs = twisted ? kTwists[twist].name : "the fuzzer's families";
  for (const std::string& row : {inputs, std::string("total")}) {
    Counts& counts = table[row];
    counts.calls += 1;
    counts.long_calls += is_long ? 1 : 0;
    counts.inconclusive += verdict.outcome == Outcome::kInconclusive ? 1 : 0;
    counts.alarms += verdict.failed() ? 1 : 0;
  }
  if (verdict.failed()) {
    fmt::print("call {}, {}, {}: {}\n  {}\n", index, variant.scope.declaration.name, inputs, verdict.detail,
               json_text(to_json(CaseFile{*c})));
    std::fflush(stdout);
  }
  return true;
}

int count_false_alarms(Index calls, uint64_t first, const std::string& only) {
  std::vector<std::unique_ptr<Variant>> variants;
  for (const Declaration& listed : declarations_in(ATTNCHECK_PLUGINS "variants.so")) {
    if (listed.attention.offered && (only.empty() || listed.name == only))
      variants.push_back(std::make_unique<Variant>(listed.name));
  }
  if (variants.empty()) throw Unavailable("there is no such variant");
  std::map<std::string, Counts> table;
  for (uint64_t index = first; calls > 0; ++index) {
    try {
      calls -= make_call(*variants[index % variants.size()], index, table) ? 1 : 0;
    } catch (const CutShort& ended) {
      if (ended.verdict.failed()) throw;
    }
  }
  fmt::print(
      "{} variants\n\n| Inputs | Calls | Long | Cannot judge | False alarms |\n|---|--:|--:|--:|--:|\n",
      variants.size());
  for (const auto& [inputs, n] : table)
    fmt::print("| {} | {} | {} | {} | {} |\n", inputs, n.calls, n.long_calls, n.inconclusive, n.alarms);
  return table["total"].alarms == 0 ? 0 : 1;
}

}  // namespace
}  // namespace attncheck

int main(int count, char** arguments) try {
  if (count < 2) throw std::invalid_argument("usage: false_alarms CALLS [FIRST_CALL [VARIANT]]");
  return attncheck::count_false_alarms(std::stoll(arguments[1]), count > 2 ? std::stoull(arguments[2]) : 0,
                                       count > 3 ? arguments[3] : "");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
