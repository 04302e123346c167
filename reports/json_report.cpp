#include "reports/json_report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "fuzz/cases/json_text.hpp"
#include "reference/fields.hpp"

namespace attncheck {
namespace {

Json finding_json(const Finding& finding, size_t index) {
  return {{"kind", name_of(finding.verdict.failure)},
          {"pass", finding.verdict.pass},
          {"case", to_json(finding.file)},
          {"diagnosis", fmt::format("{}", fmt::join(finding.diagnosis, "\n"))},
          {"file", finding_path(finding, index)},
          {"failures", finding.failures},
          {"source", finding.source},
          {"original", to_json(CaseFile{finding.original})},
          {"known_entry", to_json(finding.known_entry())}};
}

Json coverage_json(const Coverage& coverage) {
  const auto table = [](const CoverageTable& part) {
    return Json{{"judged", part.judged}, {"unjudged", part.unjudged}};
  };
  return {{"features", table(coverage.features)},
          {"pairs", table(coverage.pairs)},
          {"sizes", table(coverage.sizes)},
          {"families", table(coverage.families)},
          {"undeclared", coverage.undeclared}};
}

}  // namespace

std::string finding_path(const Finding& finding, size_t index) {
  return fmt::format("findings/{:02}-{}-{}.json", index + 1,
                     to_text(field_named("op").get(finding.file.subject)), name_of(finding.verdict.failure));
}

Json report_json(const RunResult& result, bool complete) {
  constexpr std::array kCommands{"gate", "fuzz", "replay"};
  const Tally& tally = result.tally;
  Json ratios = Json::object();
  for (size_t output = 0; output < kOutputNames.size(); ++output)
    ratios[kOutputNames[output]] = tally.error_over_bound[output];
  Json known = Json::array();
  for (const KnownEntry& entry : result.known) {
    known.push_back(to_json(entry));
    known.back().update({{"judged", entry.judged}, {"failures", entry.failures}});
  }
  Json findings = Json::array();
  for (const Finding& finding : result.findings) findings.push_back(finding_json(finding, findings.size()));

  return {{"version", kReportFormatVersion},
          {"attncheck", ATTNCHECK_VERSION},
          {"command", kCommands[static_cast<size_t>(result.mode)]},
          {"kernel", result.kernel},
          {"device", result.device},
          {"seed", result.seed},
          {"exit_code", exit_code(result)},
          {"partial", !complete || !result.stopped_early.empty()},
          {"stopped_because", result.stopped_early},
          {"cases", tally.judged()},
          {"seconds", result.seconds},
          {"passed", tally.passed},
          {"failed", tally.failed},
          {"inconclusive", tally.inconclusive},
          {"unsupported", tally.unsupported},
          {"not_judged", tally.not_judged},
          {"sampled", {{"cases", tally.sampled}, {"share_of_rows", tally.sampled_share()}}},
          {"error_over_bound", ratios},
          {"paths", tally.paths},
          {"coverage", coverage_json(result.coverage)},
          {"digest", fmt::format("{:016x}", tally.digest)},
          {"known", known},
          {"findings", findings}};
}

}  // namespace attncheck
