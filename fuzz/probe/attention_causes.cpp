#include "fuzz/probe/attention_causes.hpp"

#include "fuzz/case/fields.hpp"
#include "fuzz/case/unusual.hpp"
#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/edit_search.hpp"
#include "fuzz/probe/effects.hpp"
#include "fuzz/probe/explain.hpp"
#include "fuzz/probe/interventions.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/refits.hpp"
#include "fuzz/probe/result_rules.hpp"
#include "fuzz/probe/second_faults.hpp"
#include "fuzz/probe/signs.hpp"
#include "fuzz/probe/traces.hpp"
#include "fuzz/probe/weight_differences.hpp"

namespace attncheck {
namespace {

// Each of a thousand hypotheses costs a run of the reference on the shrunk case.
bool is_cheap(const AttentionEvidence& shrunk) { return plain_work(shrunk.subject, 16) <= 4e6; }

bool bears_many_runs(const std::vector<AttentionEvidence>& failing) {
  return bears_many_guesses(failing) && is_cheap(failing.front());
}

Diagnosis with_exceptions(Diagnosis found) {
  found.lines.emplace_back("has-exceptions"_id);
  return found;
}

// Under bounds so wide that the negated results fit as well, a hypothesis has predicted nothing.
bool fits_vacuously(const Hypothesis<AttentionEvidence>& hypothesis, std::vector<AttentionEvidence> failing,
                    size_t output) {
  bool has_signs = false;
  for (AttentionEvidence& piece : failing) {
    for (float& value : each_output(piece.results)[output]->values()) {
      has_signs = has_signs || (std::isfinite(value) && value != 0);
      value = -value;
    }
  }
  return has_signs && test_on(hypothesis, failing) != Outcome::kFail;
}

}  // namespace

AttentionCauses::AttentionCauses(Runner& runner, const Gatherer<AttentionEvidence>& gatherer,
                                 Specimens& specimens, const std::optional<Case>& unshrunk)
    : runner_(runner),
      gatherer_(gatherer),
      specimens_(specimens),
      near_(specimens.near()),
      unshrunk_(unshrunk),
      output_(first_wrong_output(near_.failing.front())),
      forward_(!is_gradient(output_)) {}

// The search goes on past an effect, which gives way only to a rule.
void AttentionCauses::take(Diagnosis found) {
  if (std::ranges::count(refuted_, with_remedy(found.cause, "")) > 0) return;
  if (is_effect(found)) {
    if (effect_.lines.empty()) effect_ = std::move(found);
  } else if (effect_.lines.empty() || is_rule(found)) {
    found_ = std::move(found);
  }
}

void AttentionCauses::otherwise(bool applies, const Way& way) {
  if (applies && found_.lines.empty()) take(unless_cut_short(runner_, way));
}

// These need no further call, so they also serve after a probe has made the kernel fault.
void AttentionCauses::or_by_fitting(bool applies, const Way& way) {
  if (applies && found_.lines.empty()) take(way());
}

Statement AttentionCauses::in_this_pass(const Statement& mistake) const {
  return mistake && !forward_ ? Statement("in-backward"_id, mistake) : mistake;
}

// Each way is tried only if those before it have found nothing: they go from exact fits to mere signs.
Diagnosis AttentionCauses::find() {
  try_named_mistakes();
  or_by_fitting(true, [&] { return left_at_one_number(specimens_, output_); });
  or_by_fitting(forward_, [&] { return two_mistakes(all().failing, output_); });
  otherwise(true, [&] { return with_zeros_outside(); });
  or_by_fitting(true, [&] {
    return in_this_pass(mistake_in_wrong_rows(specimens_.with_more_options(), output_,
                                              usual_mistakes(at_largest_sizes(all().failing))));
  });
  try_masks();
  try_places();
  try_ranges_and_factors();
  try_steps();
  if (found_.lines.empty()) found_ = effect_;
  if (forward_ && found_.lines.empty()) {
    if (const Statement step =
            unless_cut_short(runner_, [&] { return failing_step(runner_, near_.failing); }))
      found_.lines = {"unknown-cause"_id, step};
  }
  try_edits();
  if (!found_.cause && !refuted_.empty() &&
      (found_.lines.empty() || found_.lines[0].is("unknown-cause"_id))) {
    found_ = Statement("effect"_id, Statement("on-small-cases"_id, refuted_.front()));
    found_.lines.emplace_back("not-on-large-cases"_id);
  }
  if (!is_rule(found_) && sole_wrong_value(all().failing, output_) == 0) {
    if (const Statement part = unreached_part(specimens_, output_))
      return Statement("not-computed-in"_id, kOutputNames[output_], part);
  }
  return found_;
}

// A slip in the arithmetic may also look like keys that are hidden.
void AttentionCauses::try_edits() {
  const bool is_plainer = mentions(found_.cause, "positions-misindexed"_id);
  if (is_rule(found_) && !found_.cause.is("mask"_id) && !is_plainer) return;
  Relatives<AttentionEvidence> pieces = is_rule(found_) ? all() : specimens_.with_more_options();
  if (!is_rule(found_)) pieces.add(gatherer_.changed(near_.failing.front().subject, sharpenings()));
  Diagnosis edit = edit_of_attention(pieces, output_,
                                     !is_rule(found_) ? Slip::kTwofold
                                     : is_plainer     ? Slip::kMistaken
                                                      : Slip::kOmitted);
  const auto is_of_blocks = [](const Statement& line) { return mentions(line, "blocks-start-at"_id); };
  if (!holds_everywhere(edit) && std::ranges::any_of(found_.lines, is_of_blocks)) {
    const Diagnosis measured = unless_cut_short(runner_, [&] {
      std::map<const AttentionEvidence*, BlockStarts> blocks;
      for (const AttentionEvidence& piece : all().failing) {
        if (BlockStarts starts = read_block_starts(runner_, piece); !starts.empty())
          blocks[&piece] = std::move(starts);
      }
      return edit_of_attention(all(), output_, Slip::kTwofold, blocks);
    });
    if (measured.cause) edit = measured;
  }
  // Any rows that have lost keys are like those of some edit.
  const auto is_of_mask = [](const Statement& line) {
    return mentions(line, "mask"_id) || mentions(line, "backward-mask"_id);
  };
  const bool omits = mentions(edit.cause, "line-missing"_id) ||
                     (!forward_ && is_effect(found_) && sole_wrong_value(all().failing, output_) != 0);
  if ((!holds_everywhere(edit) || !omits) && std::ranges::any_of(found_.lines, is_of_mask)) return;
  if (edit.cause && is_rule(found_) && !is_plainer) {
    found_.lines.emplace_back("or"_id, edit.cause);
  } else if (edit.cause) {
    found_ = std::move(edit);
  }
}

// At small sizes and settings many mistakes are alike, so one that fits must predict the wide cases too.
void AttentionCauses::try_named_mistakes() {
  AttentionHypotheses hypotheses = hypotheses_for(near_.failing, output_);
  AttentionHypotheses fitting = hypotheses;
  std::erase_if(fitting, [&](const auto& hypothesis) {
    return test_on(hypothesis, near_.failing) != Outcome::kPass ||
           fits_vacuously(hypothesis, near_.failing, output_);
  });
  if (!fitting.empty()) {
    // Where none of them fits a case, that may have met another fault, and the best of them is still told.
    AttentionHypotheses best = fitting;
    for (const AttentionEvidence& piece :
         std::span(specimens_.with_more_options().failing).subspan(near_.failing.size())) {
      const auto is_refuted = [&](const auto& hypothesis) {
        return hypothesis.test(piece) == Outcome::kFail;
      };
      std::erase_if(fitting, is_refuted);
      if (!fitting.empty()) best = fitting;
    }
    const Diagnosis near = causes_among(best, near_);
    found_ = causes_among(fitting, specimens_.with_more_options());
    if (found_.cause && found_.lines.front().is("where-it-fails"_id)) {
      if (const Statement sizes = sizes_with_mistake(fitting.front(), all())) found_.lines.push_back(sizes);
    }
    if (!found_.cause && near.cause) {
      const std::vector<AttentionEvidence>& failing = specimens_.with_more_options().failing;
      const auto refuting = std::ranges::find_if(
          failing, [&](const auto& piece) { return best.front().test(piece) == Outcome::kFail; });
      if (refuting != failing.end() && !may_have_second_fault(runner_, gatherer_, refuting->subject)) {
        for (const auto& hypothesis : best) refuted_.push_back(with_remedy(hypothesis.what, ""));
        return;
      }
      on_small_cases_ = near;
      on_small_cases_.lines.front() =
          with_remedy({"on-small-cases"_id, with_remedy(near.cause, "")}, near.cause.remedy);
      on_small_cases_.lines.emplace_back("not-on-large-cases"_id);
    }
  }
  if (on_small_cases_.cause) return;
  if (!found_.cause) found_ = conventions_that_fit_roughly(hypotheses, near_);
  if (found_.cause == Statement("rounded"_id, "lse") || found_.cause.is("backward-lse-rounded"_id))
    append(found_, unless_cut_short(runner_, [&] { return roundings(); }));
}

// NaN from outside a tensor fits nothing, so the search is made again with zeros there.
Diagnosis AttentionCauses::with_zeros_outside() {
  const auto result_of = [&](const Results& results) { return *each_output(results)[output_]; };
  const auto spoilt = std::ranges::find_if(
      all().failing, [&](const AttentionEvidence& piece) { return has_nan(result_of(piece.results)); });
  const std::vector<std::string> names =
      spoilt == all().failing.end() || has_zeros_outside_
          ? std::vector<std::string>()
          : sources_of_nan(runner_, Op::kAttention, &spoilt->problem, [&] {
              return result_of(runner_.attention(spoilt->subject, spoilt->problem).results);
            });
  if (names.empty()) return {};
  const Cleared cleared(runner_, names);
  Relatives<AttentionEvidence> again{{}, near_.passing, {}};
  for (const AttentionEvidence& piece : near_.failing) {
    std::optional<AttentionEvidence> now = gatherer_.observe(piece.subject);
    if (now && gatherer_.resemblance(*now) == Outcome::kFail) again.failing.push_back(std::move(*now));
  }
  Diagnosis found;
  if (!again.failing.empty()) {
    Specimens specimens(runner_, gatherer_, std::move(again));
    AttentionCauses causes(runner_, gatherer_, specimens, unshrunk_);
    causes.has_zeros_outside_ = true;
    found = causes.find();
  }
  if (!found.cause) found = {};
  // That is what those zeros do, and not what the kernel does.
  if (mentions(found.cause, "ignored"_id) || mentions(found.cause, "read-as-zeros"_id)) {
    found.cause = nan_from_outside(names);
    found.lines = {found.cause, {"with-zeros-outside"_id, found.lines.front()}};
    return found;
  }
  append(found, nan_from_outside(names));
  return found;
}

void AttentionCauses::try_masks() {
  or_by_fitting(true, [&] {
    const Statement moved = misplaced_queries(specimens_.with_more_options().failing, output_);
    if (!moved.is("wrong-first-position"_id)) return Diagnosis(in_this_pass(moved));
    // An example says less than a rule.
    const Diagnosis rule = misindexed(true);
    return rule.cause ? rule : in_this_pass(moved);
  });
  if (!found_.lines.empty() && (holds_everywhere(found_) || !forward_) &&
      !mentions(found_.lines[0], "in-wrong-rows"_id))
    return;
  const auto read = [&](std::span<const AttentionEvidence> failing) {
    return unless_cut_short(runner_, [&] {
      return forward_ ? read_mask_back(runner_, failing, all().passing)
                      : read_gradient_mask_back(runner_, failing);
    });
  };
  Diagnosis mask = read(all().failing);
  bool holds_with_more_options = false;
  // An edge that lies outside the keys has no formula, but another option may have one that does not.
  if (mentions(mask.cause, "sees-every-key"_id) || mentions(mask.cause, "sees-no-key"_id) ||
      (!mask.lines.empty() && on_small_cases_.cause)) {
    const Diagnosis fuller = read(specimens_.with_more_options().failing);
    holds_with_more_options = fuller.cause && !mentions(fuller.cause, "some-pairs-where"_id);
    if (holds_with_more_options) mask = fuller;
  }
  // A wide case may meet a second fault.
  if (mask.lines.empty() && all().failing.size() > near_.failing.size()) mask = read(near_.failing);
  if (mask.lines.empty()) return;
  // Keys that are lost after the softmax read as hidden too.
  if (output_ == kOutIndex && found_.lines.empty() &&
      unless_cut_short(runner_, [&] { return has_right_lse(runner_, specimens_.roomy()); })) {
    if (is_effect(mask)) return;
    effect_ = mask;
    effect_.lines = {"right-up-to-lse"_id, {"effect"_id, mask.lines.front()}};
    return;
  }
  const size_t clauses = clauses_in_rules(mask);
  // A wrong length moves the bounds of the loop with it.
  or_by_fitting(mask.cause.is("edited"_id) && mask.lines.size() == 1, [&] {
    const Statement count = miscounted(specimens_.with_more_options().failing, output_);
    return mentions(count, "differs"_id) ? in_this_pass(count) : Statement();
  });
  if (clauses > 1) {
    or_by_fitting(clauses == kNoExactRule,
                  [&] { return in_this_pass(miscounted(specimens_.with_more_options().failing, output_)); });
    or_by_fitting(true, [&] { return misindexed(true); });
    or_by_fitting(clauses == kNoExactRule,
                  [&] { return in_this_pass(misindexed_input(all().failing, output_)); });
    otherwise(forward_ && clauses == kNoExactRule, [&] { return trace_mask(runner_, specimens_.roomy()); });
    or_by_fitting(clauses == kNoExactRule && !holds_with_more_options, [&] { return on_small_cases_; });
    // What the padding of a shard holds is the kernel's own affair, and breaks rules in terms of slots.
    if (found_.lines.empty() && near_.failing.front().subject.mesh > 1 && clauses == kNoExactRule &&
        mentions(mask.lines.front(), "mask-example"_id) &&
        !mentions(mask.lines.front(), "edge-given-by"_id) &&
        specimens_.first_scattered() < all().failing.size()) {
      Diagnosis mostly = read(std::span(all().failing).first(specimens_.first_scattered()));
      if (clauses_in_rules(mostly) == 1) found_ = with_exceptions(std::move(mostly));
    }
    // A row that is overwritten looks like one without keys.
    otherwise(clauses == kNoExactRule, [&] {
      const Statement rule = results_rule(specimens_, output_);
      return rule.is("in-part-alone"_id) ? rule : Statement();
    });
  }
  const bool tells_little = clauses == kNoExactRule || mentions(mask.lines[0], "sees-no-key"_id) ||
                            has_part(mask.lines[0], [](const Statement& part) {
                              return part == Statement("above"_id, "batch-index", 0);
                            });
  if (found_.lines.empty() && is_effect(mask) && tells_little) return take(mask);
  // Beside a cause, a rule that is not exact or not plain only confuses.
  if (!found_.cause || (clauses != kNoExactRule && !is_effect(mask) && !mask.cause.is("edited"_id) &&
                        !mentions(mask.cause, "in-some-tiles"_id)))
    append(found_, mask);
}

Diagnosis AttentionCauses::misindexed(bool of_mask) {
  if (!bears_many_runs(all().failing)) return {};
  const Diagnosis found = plainest_among(index_hypotheses(with_most_heads(all().failing), output_, of_mask),
                                         specimens_.with_more_options());
  // Any index that leaves its tensor gives zeros.
  return holds_everywhere(found) || sole_wrong_value(all().failing, output_) != 0 ? found : Diagnosis();
}

Diagnosis AttentionCauses::misindexed_in_wrong_rows() {
  Relatives<AttentionEvidence> rows{all().failing, {}, {}};
  if (!bears_many_runs(rows.failing)) return {};
  for (AttentionEvidence& piece : rows.failing) piece.fits_wrong_rows_alone = true;
  Diagnosis found = plainest_among(index_hypotheses(with_most_heads(rows.failing), output_, false), rows);
  if (found.cause) found.lines.front() = {"in-wrong-rows"_id, found.lines.front()};
  return found;
}

void AttentionCauses::try_places() {
  otherwise(forward_, [&] { return read_padding_back(runner_, all().failing); });
  or_by_fitting(true, [&] {
    Diagnosis misplaced = misplaced_results(specimens_.with_more_options().failing, output_);
    if (misplaced.cause) append(misplaced, results_rule(specimens_, output_));
    if (misplaced.lines.size() == 1) append(misplaced, written_elsewhere(all().failing, output_));
    if (misplaced.cause && output_ <= kLseIndex && near_.failing.front().subject.mesh == 1 &&
        misplaced.lines.size() == 1) {
      // Without a mask, a row that gets another's Q has that one's results.
      const Diagnosis read =
          unless_cut_short(runner_, [&] { return trace_inputs(runner_, specimens_.roomy()); });
      if (read.cause) misplaced.lines.emplace_back("or"_id, read.cause);
    }
    return misplaced;
  });
  or_by_fitting(output_ == kLseIndex, [&] { return wrong_lse_formula(near_.failing); });
  or_by_fitting(forward_ && bears_many_guesses(near_.failing), [&] {
    AttentionHypotheses list;
    std::ranges::transform(mistakes_on_one_path(at_largest_sizes(near_.failing)), std::back_inserter(list),
                           solves_instead);
    return plainest_among(list, all());
  });
  or_by_fitting(true, [&] { return misindexed(false); });
  or_by_fitting(true, [&] { return in_this_pass(misindexed_input(all().failing, output_)); });
}

void AttentionCauses::try_ranges_and_factors() {
  const std::vector<AttentionEvidence>& failing = near_.failing;
  otherwise(forward_, [&] { return read_bias_type_back(runner_, failing); });
  otherwise(forward_, [&] { return read_codes_back(runner_, failing); });
  otherwise(true, [&] { return nan_of_hidden_keys(runner_, failing.front()); });
  otherwise(forward_, [&] { return overflow_of_values(runner_, failing); });
  otherwise(forward_, [&] { return underflow_at_another_level(runner_, failing.front()); });
  const PassesAfter passes = [&](const ProblemChange& change) {
    return passes_after(runner_, std::span(failing).first(1), change);
  };
  otherwise(true, [&] {
    const Statement hazard = hazard_behind(all(), output_, passes);
    if (hazard.is("negative-scale-nan"_id) || hazard.is("zero-scale-nan"_id)) {
      const auto whole_tiles = [](Case& c) {
        without_masks(c);
        c.q_len = c.kv_len = 256;
      };
      if (!gatherer_.changed(failing.front().subject, {whole_tiles}).failing.empty())
        return Statement("scale-nan"_id, hazard.is("zero-scale-nan"_id) ? "of 0" : "below 0");
    }
    if (hazard.is("rescale-overflows"_id) && fails_within_each_tile(runner_, failing.front()))
      return Statement("low-weight-not-zero"_id);
    const Statement influence = hazard ? stray_influence(runner_, failing.front()) : Statement();
    // Hazards tell of hidden keys, but not of other queries.
    return is_influence_of("q", influence) ? influence : hazard;
  });
  or_by_fitting(true, [&] { return causes_among(fitted_hypotheses(failing, output_), all()); });
  or_by_fitting(true,
                [&] { return in_this_pass(miscounted(specimens_.with_more_options().failing, output_)); });
  otherwise(true, [&] { return roundings(); });
}

// A shrunk case is often the most marginal failure, so a looser model must also cover the unshrunk one.
Diagnosis AttentionCauses::roundings() {
  const Observe observe = [&](const Case& c) { return observe_attention(runner_, c); };
  std::vector<AttentionEvidence> failing = near_.failing;
  std::optional<AttentionEvidence> original =
      unshrunk_ && small_enough(*unshrunk_) ? observe(*unshrunk_) : std::nullopt;
  if (original && first_wrong_output(*original) < kOutputs.size()) failing.push_back(std::move(*original));
  return undeclared_roundings(runner_, std::move(failing), observe);
}

void AttentionCauses::try_steps() {
  const std::vector<AttentionEvidence>& failing = near_.failing;
  // A rounded input gives no gross error. Results of zero do not tell which input is.
  or_by_fitting(sole_wrong_value(all().failing, output_) != 0 &&
                    (std::ssize(all().failing) >= kSeveralRows ? is_cheap(failing.front())
                                                               : bears_many_runs(all().failing)),
                [&] {
                  return plainest_among(spoilt_inputs(with_most_heads(all().failing), output_),
                                        specimens_.with_more_options());
                });

  Statement of_results;
  otherwise(true, [&] {
    of_results = results_rule(specimens_, output_);
    // What is done to out does not reach LSE.
    if (of_results && output_ == kOutIndex &&
        std::ranges::any_of(specimens_.with_more_options().failing,
                            [](const auto& piece) { return wrong_outputs(piece)[kLseIndex]; }) &&
        !says_zero(of_results) && mentions(of_results, "differs"_id))
      return Statement("effect"_id, of_results);
    const Statement stored =
        of_results.is("differs"_id) ? Statement() : written_elsewhere(all().failing, output_);
    return stored ? stored : says_zero(of_results) ? Statement() : of_results;
  });
  otherwise(forward_, [&] { return trace_inputs(runner_, specimens_.roomy()); });
  otherwise(forward_, [&] { return trace_joint_keys(runner_, specimens_.roomy()); });
  otherwise(!forward_, [&] { return trace_incoming_gradient(runner_, specimens_.roomy()); });
  // The ways below would describe that effect once more, but for telling where lost terms have gone.
  otherwise(is_effect(effect_) && effect_.lines[0].is("effect"_id),
            [&] { return trace_summands(runner_, all().failing, output_); });
  if (found_.lines.empty()) found_ = std::exchange(effect_, {});
  otherwise(forward_, [&] { return misplaced_scales(runner_, failing); });
  otherwise(forward_, [&] { return read_repeated_keys_back(runner_, all().failing); });
  otherwise(forward_, [&] { return read_lost_weights_back(runner_, failing); });
  otherwise(!specimens_.roomy().empty(), [&] { return unread_input(runner_, specimens_.roomy().front()); });
  Diagnosis steps;
  otherwise(true, [&] {
    steps = steps_read_back();
    // Weights are read through out, and so are 0 wherever that is.
    if (of_results && says_zero(steps.cause)) steps = {};
    return steps.cause ? steps : Diagnosis();
  });
  otherwise(true, [&] { return cause_among_several(runner_, gatherer_, failing, output_); });
  otherwise(forward_, [&] { return trace_channels(runner_, specimens_.roomy()); });
  or_by_fitting(true, [&] { return misindexed_in_wrong_rows(); });
  Statement statistic = forward_ || !found_.lines.empty() ? Statement() : wrong_row_statistic(failing);
  or_by_fitting(statistic.is("backward-wrong-lse"_id), [&] { return statistic; });
  otherwise(true, [&] { return trace_summands(runner_, all().failing, output_); });
  otherwise(true, [&] {
    Statement influence =
        specimens_.roomy().empty() ? Statement() : stray_influence(runner_, specimens_.roomy().front());
    if (!influence) influence = stray_influence(runner_, failing.front());
    // The step that is wrong says where that row comes in.
    // Its probes take dO to be read rightly.
    Diagnosis both = influence && !is_influence_of("do", influence) ? steps : Diagnosis();
    append(both, influence);
    return both;
  });
  otherwise(true, [&] {
    return hazard_behind(near_, output_, [&](const ProblemChange& change) {
      return passes_after(runner_, std::span(failing).first(1), change);
    });
  });
  otherwise(steps.lines.empty(), [&] { return overflow_of_terms(runner_, failing.front()); });
  or_by_fitting(!steps.cause && steps.lines.empty(), [&] { return on_small_cases_; });
  otherwise(true, [&] {
    return mistake_beside_a_rounding(runner_, near_, output_,
                                     [&](const Case& c) { return observe_attention(runner_, c); });
  });
  // With no rule for it, the measured difference still names the step.
  or_by_fitting(!steps.lines.empty(), [&] {
    steps.cause = steps.lines.front();
    return steps;
  });
  otherwise(!forward_, [&] { return wrong_softcap_slope(runner_, failing); });
  or_by_fitting(true, [&] { return statistic; });
  or_by_fitting(true, [&] { return of_results; });
  otherwise(forward_, [&] { return read_mask_back_alone(runner_, failing); });
}

// In the finest type that still fails, small errors stand out.
Diagnosis AttentionCauses::steps_read_back() {
  std::vector<AttentionEvidence> pieces;
  for (const AttentionEvidence& piece : specimens_.roomy()) {
    std::optional<AttentionEvidence> finer;
    for (const char* type : {"fp32", "fp16"}) {
      if (!finer && piece.subject.dtype != DType::kFp32 && format_of(piece.subject.dtype).name != type)
        finer = gatherer_.observe(with_field(piece.subject, field_named("dtype"), std::string(type)));
    }
    pieces.push_back(finer && gatherer_.resemblance(*finer) == Outcome::kFail ? *finer : piece);
  }
  const auto read = forward_ ? read_softmax_back : read_gradient_steps_back;
  Diagnosis found = read(runner_, pieces);
  if (found.lines.empty() && output_ == kLseIndex) found = returned_lse_difference(pieces);
  if (found.cause || pieces.empty() || pieces.front().subject.values == Values::kNormal) return found;
  // On extreme values a difference without a rule may only follow from an underflow. Equal scores have none.
  for (AttentionEvidence& piece : pieces) piece.problem = with_equal_scores(piece.problem);
  Diagnosis level = forward_ ? read(runner_, pieces) : Diagnosis();
  return level.lines.empty() && unusual_inputs(pieces.front().subject).empty() ? found : level;
}

bool AttentionCauses::spares_rows_with_keys() {
  const auto in_empty_rows = [](const AttentionEvidence& piece) { return locate(piece).only_empty_rows; };
  return std::ranges::all_of(near_.failing, in_empty_rows) &&
         std::ranges::all_of(all().failing, in_empty_rows) &&
         all().failing.size() + all().passing.size() > near_.failing.size() + near_.passing.size();
}

}  // namespace attncheck
