// The members that report.json holds as they are. Its writer and its reader both go through these lists.
#pragma once

#include "reports/json_report.hpp"
#include "reports/phrases.hpp"

namespace attncheck {

// Thousands of such counts still add up within 63 bits.
constexpr Index kLargestCount = Index{1} << 48;

// What the reader asks of a member. One that is absent, as from an older report, reads as empty or zero.
struct Accepted {
  bool is_required = false;
  Index least = 0, most = kLargestCount;  // of a count
};

constexpr Accepted kRequired{.is_required = true}, kRequiredAbove0{.is_required = true, .least = 1};

template <class T, class Plain>
concept ConstOrNot = std::same_as<std::remove_const_t<T>, Plain>;

void each_member(auto& io, ConstOrNot<Picture> auto& picture) {
  io.choice("kind", picture.kind, kPictureKinds);
  io("output", picture.output);
  io("batch", picture.batch);
  io("head", picture.head);
  io("rows", picture.rows, kRequiredAbove0);
  io("columns", picture.columns, kRequiredAbove0);
  io("row_step", picture.row_step, kRequiredAbove0);
  io("column_step", picture.column_step, kRequiredAbove0);
  io("row_shard", picture.row_shard);
  io("column_shard", picture.column_shard);
  io("fits", picture.fits);
  io("cells", picture.cells, kRequired);
}

void each_member(auto& io, ConstOrNot<Finding> auto& finding) {
  io.choice("kind", finding.verdict.failure, kFailureNames);
  io("pass", finding.verdict.pass);
  io("failures", finding.failures, kRequiredAbove0);
  io("unexamined", finding.unexamined, {.most = finding.failures});
  io("faint", finding.marginal);
  io("fully_shrunk", finding.fully_shrunk);
  io("confirmed", finding.confirmed);
  io("size_rules", finding.size_rules);
  io("least_sizes", finding.least_sizes);
  io("source", finding.source);
}

// Beside those of a known-findings file.
void each_member(auto& io, ConstOrNot<KnownEntry> auto& entry) {
  io("judged", entry.judged);
  io("failures", entry.failures, {.most = entry.judged});
  io("lapsed", entry.lapsed);
}

void each_member(auto& io, ConstOrNot<Selection> auto& selection) {
  io("shards", selection.shards, {.most = UINT32_MAX});
  io("shard", selection.shard, {.most = std::max<Index>(0, selection.shards - 1)});
  io("cases", selection.cases);
  io("where", selection.where);
}

void each_member(auto& io, ConstOrNot<Gap> auto& gap) {
  io("tried", gap.tried);
  io("reason", gap.reason);
  io("beyond_chance", gap.beyond_chance);
}

void each_member(auto& io, ConstOrNot<CoverageTable> auto& table) {
  io("judged", table.judged);
  io("unjudged", table.unjudged);
  io.unless_empty("refused", table.refused);
}

void each_member(auto& io, ConstOrNot<Coverage> auto& coverage) {
  io("features", coverage.features);
  io("pairs", coverage.pairs);
  io("sizes", coverage.sizes);
  io("families", coverage.families);
  io("undeclared", coverage.undeclared);
}

// A whole result has these too.
void each_member_of_a_run(auto& io, auto& run) {
  io("device", run.device);
  io("fingerprints", run.fingerprints);
  io("seed", run.seed, kRequired);
  io("selection", run.selection);
  io("stopped_because", run.stopped_early);
}

void each_member(auto& io, ConstOrNot<MergedRun> auto& run) {
  io("folder", run.folder);
  each_member_of_a_run(io, run);
  io("cases", run.judged);
  io("seconds", run.seconds);
  io.digest("digest", run.digest);
}

void each_member(auto& io, ConstOrNot<RunResult> auto& result) {
  auto& tally = result.tally;
  io("attncheck", result.attncheck);
  io.choice("command", result.mode, kCommandNames);
  io("kernel", result.kernel, kRequired);
  each_member_of_a_run(io, result);
  io("replay_options", result.replay_options);
  io("interrupted", result.interrupted);
  io("planned", result.planned);
  io("seconds", result.seconds, kRequired);
  io("passed", tally.passed, kRequired);
  io("failed", tally.failed, kRequired);
  io("inconclusive", tally.inconclusive);
  io("unsupported", tally.unsupported);
  io("filtered", tally.filtered, {.most = tally.unsupported});
  io("skipped", tally.skipped);
  io("untested", result.untested);
  io("paths", tally.paths);
  io("coverage", result.coverage);
  io("gaps", result.gaps);
  io("passed_over", result.passed_over);
  io.digest("digest", tally.digest);
  io("merged", result.merged);
  io("missing", result.missing);
}

}  // namespace attncheck
