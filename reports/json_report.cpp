#include "reports/json_report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "fuzz/case/fields.hpp"
#include "fuzz/case/json_text.hpp"
#include "fuzz/case/redeclaration.hpp"
#include "fuzz/findings/proposed_entries.hpp"
#include "fuzz/protocol/statement_json.hpp"
#include "reports/phrases.hpp"
#include "reports/text.hpp"
#include "reports/wording/wording.hpp"

namespace attncheck {
namespace {

Json pictures_json(const std::vector<Picture>& pictures) {
  Json list = Json::array();
  for (const Picture& picture : pictures) {
    list.push_back({{"kind", kPictureKinds[static_cast<size_t>(picture.kind)]},
                    {"output", picture.output},
                    {"batch", picture.batch},
                    {"head", picture.head},
                    {"rows", picture.rows},
                    {"columns", picture.columns},
                    {"row_step", picture.row_step},
                    {"column_step", picture.column_step},
                    {"row_shard", picture.row_shard},
                    {"column_shard", picture.column_shard},
                    {"fits", picture.fits},
                    {"cells", picture.cells}});
  }
  return list;
}

Json finding_json(const Finding& finding, size_t index) {
  const std::vector<KnownEntry> entries = finding.known_entries();
  const Statement& cause = finding.verdict.cause;
  Json json{
      {"kind", name_of(finding.verdict.failure)},
      {"pass", finding.verdict.pass},
      {"case", to_json(finding.file)},
      {"diagnosis", fmt::format("{}", fmt::join(sentences_of(finding.diagnosis), "\n"))},
      {"file", finding_path(finding, index)},
      {"failures", finding.failures},
      {"unexamined", finding.unexamined},
      {"cause", sentence_of(with_remedy(cause, ""))},
      {"faint", finding.marginal},
      {"fully_shrunk", finding.fully_shrunk},
      {"confirmed", finding.confirmed},
      {"size_rules", finding.size_rules},
      {"least_sizes", finding.least_sizes},
      {"source", finding.source},
      {"original", to_json(CaseFile{finding.original})},
      {"known_entry", to_json(std::accumulate(entries.begin(), entries.end(), entries.front(), joined))}};
  for (const KnownEntry& entry : entries) json["known_entries"].push_back(to_json(entry));
  if (!finding.script.empty()) json["script"] = finding.script;
  if (finding.generated) json["generated_case"] = to_json(*finding.generated);
  if (finding.unusual_input) json["unusual_input"] = sentence_of(finding.unusual_input);
  if (cause && !cause.is("verbatim"_id)) json["cause_data"] = statement_json(cause);
  if (index < kMostPicturedFindings) {
    json["pictures"] = pictures_json(finding.pictures);
    json["original_pictures"] = pictures_json(finding.original_pictures);
  }
  return json;
}

Json selection_json(const Selection& selection) {
  return {{"shard", selection.shard},
          {"shards", selection.shards},
          {"cases", selection.cases ? Json(*selection.cases) : Json()},
          {"where", selection.where}};
}

std::string digest_text(uint64_t digest) { return fmt::format("{:016x}", digest); }

// Two names that differ only in bytes that are not UTF-8 would be written as one key, twice.
template <class Pairs>
Json texts_json(const Pairs& pairs) {
  Json json = Json::object();
  for (const auto& [name, text] : pairs) json[printable(name)] = text;
  return json;
}

Json gaps_json(const std::map<std::string, Gap>& gaps) {
  Json json = Json::object();
  for (const auto& [name, gap] : gaps)
    json[name] = {{"tried", gap.tried}, {"reason", gap.reason}, {"beyond_chance", gap.beyond_chance}};
  return json;
}

Json files_json(const std::map<std::string, std::string>& reasons) {
  Json list = Json::array();
  for (const auto& [file, reason] : reasons) list.push_back({{"file", file}, {"reason", reason}});
  return list;
}

Json merged_json(const std::vector<MergedRun>& runs) {
  Json list = Json::array();
  for (const MergedRun& run : runs) {
    list.push_back({{"folder", run.folder},
                    {"device", run.device},
                    {"seed", run.seed},
                    {"selection", selection_json(run.selection)},
                    {"cases", run.judged},
                    {"seconds", run.seconds},
                    {"stopped_because", run.stopped_early},
                    {"digest", digest_text(run.digest)},
                    {"fingerprints", texts_json(run.fingerprints)}});
  }
  return list;
}

Json coverage_json(const Coverage& coverage) {
  const auto table = [](const CoverageTable& part) {
    Json json{{"judged", part.judged}, {"unjudged", part.unjudged}};
    if (!part.refused.empty()) json["refused"] = part.refused;
    return json;
  };
  return {{"features", table(coverage.features)},
          {"pairs", table(coverage.pairs)},
          {"sizes", table(coverage.sizes)},
          {"families", table(coverage.families)},
          {"undeclared", coverage.undeclared}};
}

// The decorator's arguments that `probe` measured, or --declare gave.
Json declaration_json(const std::vector<std::string>& options) {
  Json json = Json::object();
  const auto option = std::ranges::find(options, "--declare");
  if (options.end() - option < 2) return json;
  for (const auto& [name, values] : arguments_in(option[1])) {
    const std::string value(values.empty() ? "" : values[0]);
    json[std::string(name)] = name == "precision"                   ? Json(values)
                              : value == "2"                        ? Json(2)
                              : value == "True" || value == "False" ? Json(value == "True")
                                                                    : Json(value);
  }
  return json;
}

}  // namespace

std::string finding_path(const Finding& finding, size_t index) {
  return fmt::format("findings/{:02}-{}-{}.json", index + 1,
                     to_text(field_named("op").get(finding.file.subject)), name_of(finding.verdict.failure));
}

Json report_json(const RunResult& result) {
  const Tally& tally = result.tally;
  Json ratios = Json::object();
  Json histograms = Json::object();
  Json unjudged = Json::object();
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    ratios[kOutputNames[output]] = tally.error_over_bound[output];
    unjudged[kOutputNames[output]] = tally.unjudged_share(output);
    histograms[kOutputNames[output]] = tally.error_histograms[output];
  }
  std::map<std::string, Index> reasons;
  for (const auto& [reason, count] : tally.not_judged) reasons[printable(reason)] += count;
  Json known = Json::array();
  for (const KnownEntry& entry : result.known) {
    known.push_back(to_json(entry));
    known.back().update({{"judged", entry.judged},
                         {"failures", entry.failures},
                         {"seen", to_json(entry.seen)},
                         {"lapsed", entry.lapsed}});
  }
  Json findings = Json::array();
  for (const Finding& finding : result.findings) findings.push_back(finding_json(finding, findings.size()));

  return {{"version", kReportFormatVersion},
          {"attncheck", result.attncheck},
          {"command", name_of(result.mode)},
          {"kernel", result.kernel},
          {"device", result.device},
          {"versions", texts_json(result.versions)},
          {"fingerprints", texts_json(result.fingerprints)},
          {"seed", result.seed},
          {"selection", selection_json(result.selection)},
          {"replay_options", result.replay_options},
          {"declaration", declaration_json(result.replay_options)},
          {"exit_code", exit_code(result)},
          {"partial", !result.stopped_early.empty() || !result.missing.empty()},
          {"interrupted", result.interrupted},
          {"stopped_because", result.stopped_early},
          {"cases", tally.judged()},
          {"planned", result.planned},
          {"judged_share", tally.judged_share()},
          {"seconds", result.seconds},
          {"passed", tally.passed},
          {"failed", tally.failed},
          {"inconclusive", tally.inconclusive},
          {"unsupported", tally.unsupported},
          {"filtered", tally.filtered},
          {"skipped", tally.skipped},
          {"not_judged", reasons},
          {"sampled", {{"cases", tally.sampled}, {"share_of_rows", tally.sampled_share()}}},
          {"error_over_bound", ratios},
          {"error_histograms", histograms},
          {"unjudged_elements", unjudged},
          {"untested", result.untested},
          {"paths", tally.paths},
          {"coverage", coverage_json(result.coverage)},
          {"gaps", gaps_json(result.gaps)},
          {"unjudged_files", files_json(result.unjudged_files)},
          {"passed_over", result.passed_over},
          {"digest", digest_text(tally.digest)},
          {"merged", merged_json(result.merged)},
          {"missing", result.missing},
          {"known", known},
          {"findings", findings}};
}

}  // namespace attncheck
