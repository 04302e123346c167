#include "reports/timing_report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "reports/bench_table.hpp"
#include "reports/html/timing_page.hpp"
#include "reports/json_report.hpp"
#include "reports/text.hpp"
#include "reports/timing_summary.hpp"
#include "reports/tune_table.hpp"

namespace attncheck {
namespace {

void count_timed_cases(const BenchResult& times, Tally& tally) {
  for (const BenchRow& row : times.rows) {
    for (const BenchEntry& entry : row.entries) tally.add(entry.subject, entry.verdict);
  }
}

TimingReport::Check check_of(const BenchResult& result, size_t contestant, std::vector<Finding>& findings) {
  Index timed = 0;
  Index lost = 0;
  std::vector<const BenchEntry*> failures;
  for (const BenchRow& row : result.rows) {
    const BenchEntry& entry = row.entries[contestant];
    timed += entry.passes.empty() ? 0 : 1;
    lost += entry.passes.empty() && !is_filtered(entry.verdict) ? 1 : 0;
    if (entry.verdict.failed()) failures.push_back(&entry);
  }
  const std::string& name = result.names[contestant];
  if (failures.empty() && (timed == 0 || lost > timed)) {
    return {name, fmt::format("was timed on only {} of {}", timed, counted(std::ssize(result.rows), "case")),
            kExitTooLittle};
  }
  if (failures.empty()) return {name, "passed and was timed on " + counted(timed, "case")};
  Finding& finding = findings.emplace_back(finding_of(*failures.front()));
  finding.failures = std::ssize(failures);
  finding.source += " of " + name;
  return {name,
          fmt::format("failed {}, first {}: {}", counted(finding.failures, "case"),
                      problem_text(finding.original), finding.verdict.detail),
          kExitFinding, finding_path(finding, findings.size() - 1)};
}

TimingReport::Check check_of(const Baseline::Comparison& comparison) {
  if (!comparison.slowdowns.empty()) {
    return {"baseline", fmt::format("slower beyond the noise: {}", fmt::join(comparison.slowdowns, "; ")),
            kExitFinding};
  }
  if (!comparison.gaps.empty())
    return {"baseline", fmt::format("{}", fmt::join(comparison.gaps, "; ")), kExitTooLittle};
  return {"baseline", counted(comparison.compared, "time") + " compared, and none is slower"};
}

// A case that the user gave must have been judged for some kernel.
void add_unjudged_own_cases(const BenchResult& result, std::vector<TimingReport::Check>& checks) {
  for (const BenchRow& row : result.rows) {
    if (row.problem.pattern != kOwnCases ||
        std::ranges::any_of(row.entries, [](const BenchEntry& entry) { return entry.verdict.judged(); }))
      continue;
    checks.push_back({problem_text(row.problem.subject), why_untimed(row.entries.front()), kExitTooLittle});
  }
}

Json means_json(const BenchResult& times) {
  Json means = Json::array();
  for (const PatternMean& mean : pattern_means(times)) {
    means.push_back({{"name", times.names[mean.contestant]},
                     {"pattern", mean.pattern},
                     {"pass", kTimedPassNames[mean.pass]},
                     {"cases", mean.timed},
                     {"rate", mean.rate},
                     {"unit", mean.unit}});
    if (mean.compared == 0) continue;
    means.back().update({{"compared", mean.compared},
                         {"speedup", mean.speedup},
                         {"best", mean.best},
                         {"worst", mean.worst},
                         {"worst_case", to_json(CaseFile{mean.worst_case})}});
  }
  return means;
}

Json report_json(const TimingReport& report) {
  const Json whole = report_json(report.judged);
  Json json;
  for (const char* field :
       {"version", "attncheck", "seed", "partial", "stopped_because", "cases", "seconds", "findings"})
    json[field] = whole.at(field);
  json.update({{"command", report.command}, {"exit_code", report.exit_code}, {"notes", report.notes}});
  json.update(report.own_fields);
  json.update({{"means", means_json(report.times)}, {"timings", bench_json(report.times).at("timings")}});
  return json;
}

}  // namespace

TimingReport bench_report(const BenchResult& result, const std::optional<Baseline::Comparison>& comparison,
                          double seconds, const std::string& interrupted) {
  TimingReport report{"bench", fmt::format("{}", fmt::join(result.names, ", ")), result};
  report.notes = untimed_notes(result);
  report.judged.seconds = seconds;
  report.judged.stopped_early = interrupted;
  count_timed_cases(result, report.judged.tally);
  for (size_t n = 0; n < result.names.size(); ++n)
    report.checks.push_back(check_of(result, n, report.judged.findings));
  add_unjudged_own_cases(result, report.checks);
  report.own_fields["kernels"] = result.names;
  if (comparison) {
    report.checks.push_back(check_of(*comparison));
    report.own_fields["slowdowns"] = comparison->slowdowns;
  }
  const auto any = [&](ExitCode code) {
    return std::ranges::count(report.checks, code, &TimingReport::Check::outcome) > 0;
  };
  if (any(kExitTooLittle)) report.exit_code = kExitTooLittle;
  if (!interrupted.empty()) report.exit_code = kExitAborted;
  if (any(kExitFinding)) report.exit_code = kExitFinding;
  return report;
}

TimingReport tune_report(const TuneResult& result) {
  TimingReport report{"tune", result.kernel, result.times};
  report.notes = fastest_configs(result.times);
  std::ranges::move(tune_notes(result), std::back_inserter(report.notes));
  report.exit_code = exit_code(result);
  report.judged.seconds = result.seconds;
  report.judged.stopped_early = result.stopped_early;
  count_timed_cases(result.times, report.judged.tally);
  Json configs = Json::array();
  for (const TunedConfig& config : result.configs) {
    report.judged.seed = config.gate.seed;
    report.judged.tally.add(config.gate.tally);
    if (config.finding) report.judged.findings.push_back(*config.finding);
    const ExitCode outcome = config.finding           ? kExitFinding
                             : config.dropped.empty() ? kExitPassed
                                                      : kExitTooLittle;
    report.checks.push_back({config.name, fate_of(config), outcome, gate_folder(config) + "/index.html"});
    configs.push_back({{"index", config.index},
                       {"name", config.name},
                       {"gate_cases", config.gate.tally.judged()},
                       {"dropped", !config.dropped.empty()},
                       {"reason", config.dropped}});
  }
  report.own_fields = {{"kernel", result.kernel}, {"device", result.device}, {"configs", configs}};
  return report;
}

std::string gate_folder(const TunedConfig& config) { return fmt::format("gates/{}", config.index); }

void write_report(ReportFolder& folder, const TimingReport& report) {
  folder.write_findings(report.judged);
  write_json_file(folder.path() / "report.json", report_json(report));
  folder.write_file("index.html", timing_page(report));
  folder.write_file("summary.md", timing_summary(report));
  folder.write_file("junit.xml", timing_junit(report));
}

}  // namespace attncheck
