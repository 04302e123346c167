// The order in which the ways to find the cause of a wrong rotation of Q and K are tried.
#include <fmt/format.h>

#include "fuzz/case/draws.hpp"
#include "fuzz/judge/compare.hpp"
#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/effects.hpp"
#include "fuzz/probe/elementwise.hpp"
#include "fuzz/probe/quantities.hpp"
#include "reference/roundings.hpp"

namespace attncheck {
namespace {

bool fails_as(const RopeQkProblem& problem, const RopeQkEvidence& piece, size_t output) {
  PerOutput<Expected> expected = expect(problem, piece.results);
  return judge_output(problem.dtype, output, std::move(*each_output(expected)[output]), piece.results) ==
         Outcome::kFail;
}

// The first rounding under which every piece passes.
Statement other_rounding(const Relatives<RopeQkEvidence>& relatives, size_t output) {
  const std::array<std::pair<Rounding, Statement>, 4> orders{{{Rounding::kSingle, "rounds-once"_id},
                                                              {Rounding::kOrdered, "rounds-in-order"_id},
                                                              {Rounding::kEager, "both-products-rounded"_id},
                                                              {Rounding::kAny, "other-rounding"_id}}};
  for (const auto& [rounding, what] : orders) {
    const auto fails = [&, order = rounding](const RopeQkEvidence& piece) {
      RopeQkProblem other = piece.problem;
      other.rounding = order;
      return fails_as(other, piece, output);
    };
    if (std::ranges::any_of(relatives.failing, fails) || std::ranges::any_of(relatives.passing, fails))
      continue;
    return with_remedy(
        what, fmt::format("rounding=\"{}\"", field_named("rounding").choices[static_cast<size_t>(rounding)]));
  }
  return {};
}

// Whether all is right but channels that should pass through, and those only in the bits of tiny values.
bool only_tail_bits_differ(const RopeQkEvidence& piece, size_t output) {
  PerOutput<Expected> all = expect(piece.problem, piece.results);
  Expected& expected = *each_output(all)[output];
  for_each_row(expected.bound.shape(), [&](Index b, Index h, Index t) {
    double* const bounds = expected.bound.row(b, h, t);
    std::fill(bounds + piece.problem.rotary_dim, bounds + expected.bound.columns(), kFlushLimit);
  });
  return judge_output(piece.problem.dtype, output, std::move(expected), piece.results) != Outcome::kFail;
}

// Whether the angles err by no more than a chain of roundings with that unit gives: of the position, the
// frequency and their product, and of the two factors of the frequency's exponent and theirs.
bool is_within(double unit, const RopeQkEvidence& piece, size_t output) {
  const RopeQkProblem& p = piece.problem;
  Tensor<double> angles({p.q.batch(), 1, p.q.rows(), p.pairs()});
  std::vector<double> errors;
  for (Index pair = 0; pair < p.pairs(); ++pair) {
    const double radians = frequency(*p.theta, pair, p.rotary_dim);
    errors.push_back(3 * unit * (1 - std::log(radians)));
    for_each_row(angles.shape(), [&](Index b, Index h, Index t) {
      angles(b, h, t, pair) = static_cast<double>(p.position(b, t)) * radians;
    });
  }
  PerOutput<Expected> all = expect_rope_qk(p, turns_by(angles, errors));
  return judge_output(p.dtype, output, std::move(*each_output(all)[output]), piece.results) != Outcome::kFail;
}

Statement result_rule(std::span<const RopeQkEvidence> failing, size_t output) {
  std::vector<Quantity> results;
  const auto input = std::ranges::find(kRotated, output, &Rotated::output)->input;
  for (const RopeQkEvidence& piece : failing) {
    const PerOutput<Expected> expected = expect_rope_qk(piece.problem, turns_of(piece.problem));
    results.push_back(result_quantity(piece.subject, output, *each_output(piece.results)[output],
                                      *each_output(expected)[output]));
    results.back().beside({"tensor"_id, "input"}, [&](const Shape& at) {
      return (piece.problem.*input)(at[0], at[1], at[2], at[3]);
    });
    for (const Rotated& other : kRotated) {
      const Tensor<double>& exact = each_output(expected)[other.output]->exact;
      if (other.output != output && exact.shape() == results.back().right.shape())
        results.back().others.emplace_back(Statement("tensor"_id, kOutputNames[other.output]), exact);
    }
  }
  return difference_rule(kOutputNames[output], results);
}

// Unlike that of an angle, this error does not grow with the position.
Statement coarse_turns(std::span<const RopeQkEvidence> failing, size_t output) {
  for (const auto& [type, name] : {std::pair{DType::kFp16, "FP16"}, {DType::kBf16, "BF16"}}) {
    const auto fits = [&, to = type](const RopeQkEvidence& piece) {
      Turns turns = turns_of(piece.problem);
      for (size_t n = 0; n < turns.cos.values().size(); ++n) {
        turns.cos_error.values()[n] += rounding_error(to, std::abs(turns.cos.values()[n]));
        turns.sin_error.values()[n] += rounding_error(to, std::abs(turns.sin.values()[n]));
      }
      PerOutput<Expected> all = expect_rope_qk(piece.problem, turns);
      return judge_output(piece.problem.dtype, output, std::move(*each_output(all)[output]), piece.results) !=
             Outcome::kFail;
    };
    if (std::ranges::all_of(failing, fits)) return {"turns-coarse"_id, name};
  }
  return {};
}

// At high positions so loose a bound fits anything, so it must also hold on a ladder of lower ones.
Statement coarse_angles(Runner& runner, std::span<const RopeQkEvidence> failing, size_t output) {
  const Case& c = failing.back().subject;
  std::vector<RopeQkEvidence> ladder;
  for (Index first = 1; has_free_positions(c) && first + c.q_len <= c.max_position; first = 3 * first + 2) {
    RopeQkEvidence& rung = ladder.emplace_back(failing.back());
    count_positions_from(first, c.max_position, rung.problem);
    rung.results = runner.call(c, rung.problem).results;
  }
  for (const auto& [unit, name] : {std::pair{0x1p-11, "FP16 or TF32"}, {0x1p-8, "BF16"}}) {
    const auto fits = [&, u = unit](const RopeQkEvidence& piece) { return is_within(u, piece, output); };
    const auto is_far_finer = [&, u = unit](const RopeQkEvidence& piece) {
      return is_within(u / 64, piece, output);
    };
    if (std::ranges::all_of(ladder, fits) && std::ranges::all_of(failing, fits) &&
        !std::ranges::all_of(failing, is_far_finer))
      return {"angles-coarse"_id, name};
  }
  return {};
}

}  // namespace

Diagnosis rope_qk_causes(Runner& runner, const Relatives<RopeQkEvidence>& relatives, size_t output) {
  const std::vector<RopeQkEvidence>& failing = relatives.failing;
  const Case& c = failing.front().subject;
  if (const Statement rounding = other_rounding(relatives, output)) return rounding;
  if (std::ranges::all_of(failing,
                          [&](const RopeQkEvidence& piece) { return only_tail_bits_differ(piece, output); }))
    return Statement("tail-recomputed"_id);

  Diagnosis found = causes_among(named_rotations(c, output), relatives);
  // A convention would be that of both tensors.
  const bool has_right_twin =
      (output == kKOutIndex || output == kDkIndex) && found.cause.remedy.starts_with("pairing");
  if (has_right_twin)
    found = Statement("in-part-alone"_id, Statement("tensor"_id, "k"), with_remedy(found.cause, ""));
  const Case largest = with_most_heads(failing);
  if (!found.cause) found = plainest_among(misindexed_rotations(c, largest, output, false), relatives);
  const auto also = [&](bool applies, const std::function<Statement()>& probe) {
    const Statement line = applies ? unless_cut_short(runner, probe) : Statement();
    if (line) found.lines.push_back(line);
    if (!found.cause) found.cause = line;
  };
  const Statement of_results = found.cause ? Statement() : result_rule(failing, output);
  append(found, of_results);
  also(!found.cause, [&] { return position_rule(failing, output); });
  also(!found.cause, [&] { return coarse_turns(failing, output); });
  const bool has_own_angles = c.angles == Angles::kOwn;
  const Statement rotation =
      unless_cut_short(runner, [&] { return read_rotation_back(runner, failing, output); });
  // Frequencies are read at one position, so that must be right.
  const bool has_frequencies = has_own_angles && !rotation.is("wrong-position"_id);
  also(has_frequencies && !found.cause, [&] { return read_frequency_rule_back(runner, failing, output); });
  also(!found.cause, [&] {
    const Diagnosis partly =
        plainest_among(misindexed_rotations(c, largest, output, true), {failing, {}, {}});
    if (!partly.cause) return Statement();
    const std::vector marks = marks_in<RopeQkProblem>(failing, output);
    const Statement region = region_of(marks);
    return in_region(region ? region : region_by_comparisons(marks), with_remedy(partly.cause, ""));
  });
  also(!found.cause, [&] { return read_factors_back(runner, failing, output, false); });
  also(has_own_angles && !found.cause, [&] { return read_angles_back(runner, failing, output); });
  // One channel's partner or entry is a guess at what a rule tells, and a term that is added shifts every
  // digit that is read.
  if (rotation && !mentions(of_results, "too-large-by"_id) && !(found.cause && is_effect(rotation)))
    append(found, rotation);
  // A rounding does not go away with another theta.
  const bool needs_theta = std::ranges::any_of(relatives.passing, [&](const RopeQkEvidence& passing) {
    Case other = passing.subject;
    other.theta = c.theta;
    return passing.problem.pairs() >= 4 && std::ranges::count(failing, other, &RopeQkEvidence::subject) > 0;
  });
  also(has_own_angles && !found.cause && !needs_theta,
       [&] { return coarse_angles(runner, failing, output); });
  also(has_frequencies && !found.cause.is("turns-coarse"_id),
       [&] { return read_frequency_back(runner, failing.back(), output); });
  also(!found.cause, [&] { return read_factors_back(runner, failing, output, true); });
  if (is_gradient(output) && found.cause) {
    found.lines.front() = {"in-backward"_id, with_remedy(found.lines.front(), "")};
    found.cause = {"in-backward"_id, with_remedy(found.cause, "")};
  }
  return found;
}

Statement stale_rotation(const RopeQkEvidence& failure, const RopeQkProblem& earlier, size_t output) {
  const RopeQkProblem& p = failure.problem;
  const auto fits = [&](const std::function<void(RopeQkProblem&)>& keep) {
    RopeQkProblem stale = p;
    keep(stale);
    return !fails_as(stale, failure, output);
  };
  if (p.theta && earlier.theta && fits([&](RopeQkProblem& stale) { stale.theta = earlier.theta; }))
    return {"stale"_id, "theta"};
  if (earlier.cos.shape() != p.cos.shape() || earlier.positions.shape() != p.positions.shape()) return {};
  if (fits([&](RopeQkProblem& stale) { stale.positions = earlier.positions; }))
    return {"stale"_id, "positions"};
  const bool keeps_tables = fits([&](RopeQkProblem& stale) {
    stale.cos = earlier.cos;
    stale.sin = earlier.sin;
  });
  return keeps_tables ? Statement("stale"_id, "tables") : Statement();
}

}  // namespace attncheck
