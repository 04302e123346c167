#include "fuzz/probe/storage_causes.hpp"

#include "fuzz/case/fields.hpp"
#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/effects.hpp"
#include "fuzz/probe/explain.hpp"
#include "fuzz/probe/interventions.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/slot_readback.hpp"
#include "fuzz/protocol/errors.hpp"
#include "fuzz/runner/appending.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

// Whether the same problem passes when it is stored that way. Nothing if the kernel does not take it so.
std::optional<bool> passes_when(Runner& runner, const AttentionEvidence& failure,
                                const std::function<void(Case&)>& change) {
  Case c = failure.subject;
  change(c);
  c = canonical(c);
  if (c == failure.subject || contradiction(c) != nullptr ||
      undeclared_field(runner.declaration(), c) != nullptr)
    return std::nullopt;
  return !judge_attention(failure.problem, failure.expected, runner.attention(c, failure.problem).results)
              .failed();
}

// Which of the slots without a key it is that NaN leaks from.
Statement leaking_slots(Runner& runner, const AttentionEvidence& failure) {
  Case c = failure.subject;
  c.unused_keys = MaskedKeys::kLarge;
  const auto leaks_from = [&](bool before_window) {
    const auto poison = [&](const Slots& slots, Tensor<float>& v) {
      for (Index b = 0; b < c.batch; ++b) {
        const std::vector<Index>& own = slots.of[b];
        const Index unseen = std::min(keys_in_reach(failure.problem, b, 0).first, std::ssize(own));
        std::vector<Index> chosen(own.begin(),
                                  own.begin() + (before_window ? unseen / c.page_size * c.page_size : 0));
        for (Index slot = own.empty() ? 0 : own.back() + 1; !before_window && slot % c.page_size != 0; ++slot)
          chosen.push_back(slot);
        for (const Index slot : chosen) {
          for (Index h = 0; h < v.heads(); ++h) std::fill_n(slots.row(v, slot, h), v.columns(), NAN);
        }
      }
    };
    const Tensor<float> out = runner.attention(c, failure.problem, false, {.change_v = poison}).results.out;
    return std::ranges::any_of(out.values(), [](float value) { return std::isnan(value); });
  };
  if (!c.is_paged()) return "slots-without-key"_id;
  return leaks_from(false) ? "page-tails"_id : leaks_from(true) ? "freed-pages"_id : "slots-without-key"_id;
}

// With equal scores, and a V that is each sequence's number on its new keys.
bool takes_other_new_keys(Runner& runner, const AttentionEvidence& failure) {
  const auto out_for = [&](bool numbered) {
    AttentionProblem p = with_equal_scores(failure.problem);
    for_each_row(p.v.shape(), [&](Index b, Index h, Index n) {
      const bool is_new = n >= p.kv_len(b) - p.q_len(b);
      std::fill_n(p.v.row(b, h, n), p.v.columns(),
                  !is_new    ? 0.0F
                  : numbered ? std::ldexp(1.0F, static_cast<int>(b % 4))
                             : 1.0F);
    });
    return runner.attention(failure.subject, p).results.out;
  };
  const Tensor<float> plain = out_for(false), numbered = out_for(true);
  bool differs = false;
  for_each_row(plain.shape(), [&](Index b, Index h, Index i) {
    const float wanted = std::ldexp(plain(b, h, i, 0), static_cast<int>(b % 4));
    differs = differs || std::abs(numbered(b, h, i, 0) - wanted) > wanted / 16 + 0x1p-14F;
  });
  return differs;
}

// Whether LSE is wrong, or the first or the last sequence's out changes with the others' K.
bool follows_other_keys(Runner& runner, const AttentionEvidence& failure) {
  Case with_lse = failure.subject;
  with_lse.return_lse = true;
  if (const auto both = observe_attention(runner, with_lse)) return wrong_outputs(*both)[kLseIndex];
  const Tensor<float>& before = failure.results.out;
  return std::ranges::any_of(std::array{Index{0}, before.batch() - 1}, [&](Index own) {
    AttentionProblem p = failure.problem;
    for_each_row(p.k.shape(), [&](Index b, Index h, Index n) {
      if (b != own) std::fill_n(p.k.row(b, h, n), p.k.columns(), 0.0F);
    });
    const Tensor<float> now = runner.attention(failure.subject, p).results.out;
    const float* const first = before.row(own, 0, 0);
    return !std::equal(first, first + std::ssize(before.values()) / before.batch(), now.row(own, 0, 0),
                       are_alike);
  });
}

bool follows_unused_slots(Runner& runner, const AttentionEvidence& failure) {
  Case c = failure.subject;
  c.unused_keys = c.unused_keys == MaskedKeys::kPlain ? MaskedKeys::kLarge : MaskedKeys::kPlain;
  return is_declared(runner, c) &&
         !std::ranges::equal(runner.attention(c, failure.problem).results.out.values(),
                             failure.results.out.values(), are_alike);
}

// `is_explained` is whether the values have a cause already, which is then not replaced by a mere condition.
Diagnosis storage_cause(Runner& runner, const AttentionEvidence& failure, bool is_explained, bool has_rule) {
  const Case& c = failure.subject;
  const auto passes = [&](const std::function<void(Case&)>& change) {
    return passes_when(runner, failure, change);
  };
  if (passes([](Case& other) { other.graph = false; }) == true) return Statement("stale-in-graph"_id);
  const bool forward = !is_gradient(first_wrong_output(failure));
  // The slots are read through V, which a kernel may take from other channels of K.
  const bool reads_slots = forward && !(c.v_in_k && c.v_head_dim < c.head_dim && is_explained && has_rule);
  if (Diagnosis found = reads_slots ? misread_slots(runner, failure, !has_rule) : Diagnosis(); found.cause)
    return found;
  // Declaring those slots finite would only stop the cases from being generated, so it is no remedy.
  if (c.unused_keys == MaskedKeys::kNan &&
      passes([](Case& other) { other.unused_keys = MaskedKeys::kLarge; }) == true)
    return Statement("unused-nan-leaks"_id, leaking_slots(runner, failure));
  if (forward && c.new_keys && c.batch > 1 && takes_other_new_keys(runner, failure))
    return Statement("from-other-sequence"_id,
                     follows_other_keys(runner, failure) ? "keys and values" : "values");
  const auto without_dots = [](AttentionProblem& p) { std::ranges::fill(p.q.values(), 0.0F); };
  if (forward && c.appends && !has_rule && follows_unused_slots(runner, failure) &&
      passes_after(runner, {&failure, 1}, without_dots))
    return Statement("keys-from-slots-to-fill"_id);
  if (is_explained) return {};
  if (error_over_bound(failure) == kInfinity && passes([](Case& other) { other.max_slack = 0; }) == true)
    return Statement("empty-split-nan"_id);
  // The others say what the kernel takes for granted.
  const std::initializer_list<std::pair<StatementId, void (*)(Case&)>> habits{
      {"unused-keys-leak"_id, [](Case& other) { other.unused_keys = MaskedKeys::kPlain; }},
      {"needs-valid-entries"_id, [](Case& other) { other.unused_entries = UnusedEntries::kValid; }},
      {"takes-maxima-as-tight"_id, [](Case& other) { other.max_slack = 0; }},
      {"takes-table-as-tight"_id, [](Case& other) { other.spare_entries = 0; }},
      {"takes-tokens-as-tight"_id, [](Case& other) { other.spare_tokens = 0; }},
      {"shared-row-not-broadcast"_id, [](Case& other) { other.shared_rows = false; }},
      {"takes-pools-as-separate"_id, [](Case& other) { other.kv_pool = KvPool::kSeparate; }}};
  for (const auto& [id, change] : habits) {
    if (passes(change) == true) return Statement(id);
  }
  // The slots of V were read back, and are right.
  const auto in_order = [](Case& other) {
    other.page_table = Pages::kOrdered;
    other.listed_pages.clear();
  };
  if (forward && is_gross(failure) && passes(in_order) == true &&
      passes_after(runner, {&failure, 1}, without_dots))
    return Statement("k-from-other-slots"_id);
  return {};
}

}  // namespace

Diagnosis with_storage_cause(Runner& runner, const AttentionEvidence& failure, Diagnosis found) {
  if (!has_storage_to_probe(runner, failure)) return found;
  // An index that may be K's or V's is less than the slots can tell.
  const bool is_ambiguous =
      found.lines.back().is("or"_id) && (found.cause.is("differs"_id) || found.cause.is("in-part-alone"_id));
  try {
    Diagnosis better = storage_cause(runner, failure,
                                     found.cause && !is_ambiguous && error_over_bound(failure) < kInfinity &&
                                         failure.subject.unused_keys == MaskedKeys::kPlain,
                                     is_rule(found));
    // Slots are read through V, so they cannot tell that K is right.
    const bool has_index = found.cause.is("differs"_id) && !is_ambiguous &&
                           !std::get<Statements>(found.cause.parameters.back()).front().is("taken-from"_id);
    if (!better.cause || (has_index && (failure.subject.key_indices ||
                                        found.cause.parameters.front() == Statement::Value("v"))))
      return found;
    better.lines.insert(better.lines.begin(), found.lines.front());
    // An index that fits the values tells whether it is that of K or of V, and any fit more than stray slots.
    const bool is_vague =
        better.cause.is("reads-foreign-slots"_id) || better.cause.is("reads-other-sequence"_id);
    // Probes that are the same for each sequence take another's keys for shifted ones of its own.
    const bool crosses_sequences = better.cause.is("from-other-sequence"_id);
    if ((found.cause.is("differs"_id) || (!is_rule(better) && mentions(found.cause, "index-is"_id)) ||
         (is_vague && found.cause && found.lines.back() == found.cause &&
          !found.cause.is("values-from-unused-slots"_id))) &&
        !is_ambiguous && found.cause != better.cause &&
        !(crosses_sequences && mentions(found.cause, "shifted-by-part"_id)) &&
        !(is_rule(better) && is_effect(found.cause)))
      better.lines.push_back(found.cause);
    return better;
  } catch (const CutShort&) {
    return found;
  }
}

}  // namespace attncheck
