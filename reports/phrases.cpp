#include "reports/phrases.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <set>

#include "fuzz/case/fields.hpp"
#include "fuzz/case/json_text.hpp"
#include "reports/shortfalls.hpp"
#include "reports/text.hpp"
#include "reports/wording/wording.hpp"

namespace attncheck {
namespace {

using Lines = std::vector<std::string>;

// A summary is to fit one screen.
constexpr size_t kMostOfAKind = 4;
constexpr size_t kLongestReason = 160;

// An error's diagnosis ends with its headline, whose message the traceback may have shown.
bool repeats_message(const Lines& diagnosis) {
  const size_t start = diagnosis.empty() ? std::string::npos : diagnosis.back().find(": ");
  return start != std::string::npos &&
         std::any_of(diagnosis.begin(), diagnosis.end() - 1,
                     [&](const std::string& line) { return line.ends_with(diagnosis.back().substr(start)); });
}

void add_first_few(Lines few, const char* rest, Lines& lines) {
  if (few.size() > kMostOfAKind) {
    const size_t more = few.size() - (kMostOfAKind - 1);
    few.resize(kMostOfAKind - 1);
    few.push_back(fmt::format("and {} more {}", more, rest));
  }
  lines.insert(lines.end(), few.begin(), few.end());
}

// The sizes that shrinking made smaller, as they were.
std::string sizes_before_shrinking(const Finding& finding) {
  std::string text;
  for (const char* name : {"batch", "heads", "q_len", "kv_len", "head_dim", "mesh"}) {
    const Field& field = field_named(name);
    const FieldValue before = field.get(finding.original);
    if (field.matters(finding.original) && before != field.get(finding.file.subject))
      text += fmt::format(" {}={}", name, to_text(before));
  }
  return text;
}

// Cases that this result lacks might still fail under the entry.
bool is_surely_stale(const RunResult& result, const KnownEntry& entry) {
  return entry.is_stale() && result.selection.shards <= 1 && result.missing.empty() &&
         result.stopped_early.empty();
}

Lines known_lines(const RunResult& result, bool stale) {
  // Only the first few are shown.
  std::vector<KnownEntry> entries = result.known;
  std::ranges::stable_sort(entries, std::greater{},
                           [](const KnownEntry& entry) { return std::pair(entry.failures, entry.judged); });
  Lines lines;
  for (const KnownEntry& entry : entries) {
    if ((entry.lapsed || is_surely_stale(result, entry)) != stale) continue;
    lines.push_back(fmt::format("known {} ({}): {}", name_of(entry.kind),
                                shortened(entry.reason, kLongestReason), known_state(result, entry)));
  }
  return lines;
}

// An entry that says nothing of the symptoms would hide any other bug on its cases.
Lines narrowing_lines(const RunResult& result) {
  Lines lines;
  for (const KnownEntry& entry : result.known) {
    if (!entry.excused.empty() || entry.seen.empty()) continue;
    const std::string members = json_text(to_json(entry.seen.rounded_up()));
    lines.push_back(fmt::format("known {} ({}) would excuse other bugs too; to narrow it, add {}",
                                name_of(entry.kind), shortened(entry.reason, kLongestReason),
                                members.substr(1, members.size() - 2)));
  }
  return lines;
}

Lines path_lines(const Tally& tally) {
  Lines lines;
  for (const auto& [path, counts] : tally.paths) {
    Lines parts;
    for (const auto& [kind, count] : counts) parts.push_back(fmt::format("{} {}", kind, with_commas(count)));
    lines.push_back(fmt::format("cases run on {}: {}", path, fmt::join(parts, ", ")));
  }
  return lines;
}

void add_coverage(const Coverage& coverage, Lines& lines) {
  const auto share = [](const CoverageTable& table) {
    return fmt::format("{} of {}", table.judged.size(), table.judged.size() + table.unjudged.size());
  };
  if (!coverage.features.judged.empty()) {
    const bool has_pairs = !coverage.pairs.judged.empty() || !coverage.pairs.unjudged.empty();
    lines.push_back(fmt::format("the cases covered {} features, {}{} size classes and {} input families",
                                share(coverage.features),
                                has_pairs ? share(coverage.pairs) + " pairs of features, " : "",
                                share(coverage.sizes), share(coverage.families)));
  }
  if (!coverage.undeclared.empty())
    lines.push_back(fmt::format("not declared, so not tested: {}", fmt::join(coverage.undeclared, ", ")));
}

}  // namespace

const char* verdict_word(ExitCode code) {
  switch (code) {
    case kExitPassed: return "PASS";
    case kExitFinding: return "FAIL";
    case kExitTooLittle: return "TOO LITTLE WAS JUDGED";
    default: return "NOT FINISHED";
  }
}

std::string seeds_of(const RunResult& result) {
  std::set<uint64_t> seeds{result.seed};
  for (const MergedRun& run : result.merged) seeds.insert(run.seed);
  if (seeds.size() > 2 * kMostOfAKind)
    return fmt::format("{} and {} others", *seeds.begin(), seeds.size() - 1);
  return fmt::format("{}", fmt::join(seeds, ", "));
}

std::string shard_name(const Selection& selection) {
  if (selection.shards <= 1) return {};
  return fmt::format("{}/{}", selection.shard == 0 ? selection.shards : selection.shard, selection.shards);
}

std::string run_sentence(const RunResult& result) {
  std::string text =
      fmt::format("{}{}{}: {} judged in {:.1f} s", result.kernel, result.device.empty() ? "" : " on ",
                  result.device, counted(result.tally.judged(), "case"), result.seconds);
  if (!result.merged.empty()) text += " over " + counted(std::ssize(result.merged), "run");
  if (result.mode != Mode::kReplay) {
    const std::string seeds = seeds_of(result);
    text += fmt::format(", seed{} {}", seeds.find(' ') == std::string::npos ? "" : "s", seeds);
  }
  if (result.selection.shards > 1) text += ", shard " + shard_name(result.selection);
  return text;
}

std::string counts_sentence(const Tally& tally) {
  return fmt::format(
      "{} passed, {} failed, {} inconclusive, {} unsupported{}", with_commas(tally.passed),
      with_commas(tally.failed), with_commas(tally.inconclusive), with_commas(tally.unsupported),
      tally.skipped > 0
          ? fmt::format(", {} skipped as likely to repeat a failure", with_commas(tally.skipped))
          : "");
}

std::string share_sentence(const RunResult& result) {
  // Rounded down, so that 100% means all.
  const auto percent = [](Index part, Index whole) {
    return whole == 0 ? 0 : std::floor(100.0 * part / whole);
  };
  const Index judged = result.tally.judged();
  const Index drawn = result.tally.total();
  if (result.planned < std::max<Index>(1, judged) || !result.missing.empty())
    return fmt::format("judged {} of {} ({}%)", with_commas(judged), counted(drawn, "case"),
                       percent(judged, drawn));
  return fmt::format("judged {} of {} ({}%){}", with_commas(judged), counted(result.planned, "planned case"),
                     percent(judged, result.planned),
                     drawn > result.planned ? fmt::format(", and {}% of the {} that were drawn",
                                                          percent(judged, drawn), with_commas(drawn))
                                            : "");
}

std::string unjudged_elements_sentence(const Tally& tally) {
  Lines shares;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    if (const double share = tally.unjudged_share(output); share > 0)
      shares.push_back(fmt::format("{:.2g}% of {}", 100 * share, kOutputNames[output]));
  }
  return shares.empty() ? "" : fmt::format("no useful bound on {}", fmt::join(shares, ", "));
}

Lines warning_lines(const RunResult& result) {
  Lines lines;
  if (!result.stopped_early.empty()) lines.push_back("stopped early, because " + result.stopped_early);
  add_first_few(result.missing, "gaps", lines);
  std::ranges::move(shortfall_lines(result), std::back_inserter(lines));
  Index unexamined = 0;
  for (const Finding& finding : result.findings) unexamined += finding.unexamined;
  if (unexamined > 0)
    lines.push_back(
        fmt::format("not shrunk or explained: {}. Put the findings in --known to see what else fails",
                    counted(unexamined, "failed case")));
  add_first_few(known_lines(result, true), "known entries that no longer fail", lines);
  add_first_few(narrowing_lines(result), "known entries to narrow: see \"seen\" in report.json", lines);
  return lines;
}

Lines detail_lines(const RunResult& result) {
  const Tally& tally = result.tally;
  Lines lines;
  if (!tally.not_judged.empty() && (tally.unsupported > 0 || tally.judged() == 0)) {
    const auto commonest =
        std::ranges::max_element(tally.not_judged, {}, [](const auto& reason) { return reason.second; });
    lines.push_back(fmt::format("the commonest reason for no verdict ({}): {}",
                                counted(commonest->second, "case"),
                                shortened(commonest->first, kLongestReason)));
  }

  Lines ratios;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    if (tally.error_over_bound[output] > 0)
      ratios.push_back(fmt::format("{} {:.3f}", kOutputNames[output], tally.error_over_bound[output]));
  }
  if (!ratios.empty())
    lines.push_back(
        fmt::format("largest error that passed, as a share of its bound: {}", fmt::join(ratios, ", ")));
  if (const std::string unjudged = unjudged_elements_sentence(tally); !unjudged.empty())
    lines.push_back("in the cases that passed, rounding leaves " + unjudged);
  std::ranges::copy(result.untested, std::back_inserter(lines));
  if (tally.sampled > 0) {
    lines.push_back(fmt::format("in {}, a sample of {:.1f}% of the rows was judged",
                                counted(tally.sampled, "large case"), 100 * tally.sampled_share()));
  }
  add_first_few(path_lines(tally), "paths", lines);
  add_first_few(known_lines(result, false), "known entries", lines);
  if (result.mode != Mode::kReplay) add_coverage(result.coverage, lines);
  return lines;
}

std::string known_state(const RunResult& result, const KnownEntry& entry) {
  if (entry.lapsed) return "its example no longer fails as recorded, so it excuses nothing";
  if (is_surely_stale(result, entry))
    return fmt::format("no longer fails, on the {} here with {}", counted(entry.judged, "case"),
                       entry.where.empty()
                           ? "any fields"
                           : shortened(fmt::format("{}", fmt::join(entry.where, " ")), kLongestReason));
  if (entry.is_stale()) return "did not fail in this part of the run";
  return entry.judged == 0 ? "not reached by any case" : with_commas(entry.failures) + " failed";
}

std::string finding_title(const Finding& finding) {
  return fmt::format("{} in {}: {}", name_of(finding.verdict.failure), finding.verdict.pass,
                     describe(finding.file.subject));
}

Lines finding_lines(const Finding& finding) {
  Lines lines = sentences_of(finding.diagnosis);
  if (finding.verdict.failure == Failure::kError && repeats_message(lines)) lines.pop_back();
  if (finding.unusual_input) lines.push_back(sentence_of(finding.unusual_input));
  const std::string before = sizes_before_shrinking(finding);
  lines.push_back(
      fmt::format("Found in {}{}{}.", finding.source, before.empty() ? "" : ", and shrunk from", before));
  return lines;
}

std::string known_entry_text(const Finding& finding) {
  Lines texts;
  for (const KnownEntry& entry : finding.known_entries()) texts.push_back(json_text(to_json(entry)));
  return fmt::format("{}", fmt::join(texts, ", "));
}

std::string replay_command(const RunResult& result, const Finding& finding,
                           const std::optional<std::filesystem::path>& file) {
  // A path must not pass for an option.
  const auto path_word = [](const std::string& path) {
    return shell_word(path.starts_with('-') ? "./" + path : path);
  };
  std::string command =
      fmt::format("attncheck replay {} {}", path_word(result.kernel), file ? path_word(*file) : "-");
  for (const std::string& option : result.replay_options) command += " " + shell_word(option);
  if (file) return command;
  return fmt::format("echo {} | {}",
                     shell_word(json_text(to_json(
                         CaseFile{finding.file.subject, finding.file.after, {}, {}, finding.file.call}))),
                     command);
}

}  // namespace attncheck
