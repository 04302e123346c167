#include "reports/json_report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "fuzz/case/fields.hpp"
#include "fuzz/case/json_text.hpp"
#include "fuzz/case/redeclaration.hpp"
#include "fuzz/findings/proposed_entries.hpp"
#include "fuzz/protocol/statement_json.hpp"
#include "reports/report_members.hpp"
#include "reports/text.hpp"
#include "reports/wording/wording.hpp"

namespace attncheck {
namespace {

// Two names that differ only in bytes that are not UTF-8 would be written as one key, twice.
template <class Pairs>
Json texts_json(const Pairs& pairs) {
  Json json = Json::object();
  for (const auto& [name, text] : pairs) json[printable(name)] = text;
  return json;
}

class MemberWriter {
 public:
  template <class T>
  static Json json_of(const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
      return value;
    } else {
      MemberWriter writer;
      each_member(writer, value);
      return std::move(writer.json_);
    }
  }
  template <class T>
  static Json json_of(const std::vector<T>& items) {
    Json list = Json::array();
    for (const T& item : items) list.push_back(json_of(item));
    return list;
  }
  template <class T>
  static Json json_of(const std::map<std::string, T>& named) {
    Json json = Json::object();
    for (const auto& [name, value] : named) json[name] = json_of(value);
    return json;
  }
  static Json json_of(const Fingerprints& named) { return texts_json(named); }
  static Json json_of(const std::optional<Index>& count) { return count ? Json(*count) : Json(); }

  void operator()(const char* name, const auto& value, Accepted /*by the reader*/ = {}) {
    json_[name] = json_of(value);
  }
  void unless_empty(const char* name, const auto& list) {
    if (!list.empty()) (*this)(name, list);
  }
  void choice(const char* name, auto value, std::span<const char* const> names) {
    json_[name] = names[static_cast<size_t>(value)];
  }
  void digest(const char* name, uint64_t value) { json_[name] = fmt::format("{:016x}", value); }

 private:
  Json json_;
};

Json finding_json(const Finding& finding, size_t index) {
  const std::vector<KnownEntry> entries = finding.known_entries();
  const Statement& cause = finding.verdict.cause;
  Json json = MemberWriter::json_of(finding);
  json.update(
      {{"case", to_json(finding.file)},
       {"diagnosis", fmt::format("{}", fmt::join(sentences_of(finding.diagnosis), "\n"))},
       {"file", finding_path(finding, index)},
       {"cause", sentence_of(with_remedy(cause, ""))},
       {"original", to_json(CaseFile{finding.original})},
       {"known_entry", to_json(std::accumulate(entries.begin(), entries.end(), entries.front(), joined))}});
  for (const KnownEntry& entry : entries) json["known_entries"].push_back(to_json(entry));
  if (!finding.script.empty()) json["script"] = finding.script;
  if (finding.generated) json["generated_case"] = to_json(*finding.generated);
  if (finding.unusual_input) json["unusual_input"] = sentence_of(finding.unusual_input);
  if (cause && !cause.is("verbatim"_id)) json["cause_data"] = statement_json(cause);
  if (index < kMostPicturedFindings) {
    json["pictures"] = MemberWriter::json_of(finding.pictures);
    json["original_pictures"] = MemberWriter::json_of(finding.original_pictures);
  }
  return json;
}

Json files_json(const std::map<std::string, std::string>& reasons) {
  Json list = Json::array();
  for (const auto& [file, reason] : reasons) list.push_back({{"file", file}, {"reason", reason}});
  return list;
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
    known.back().update(MemberWriter::json_of(entry));
    known.back()["seen"] = to_json(entry.seen);
  }
  Json findings = Json::array();
  for (const Finding& finding : result.findings) findings.push_back(finding_json(finding, findings.size()));

  // own_files.cpp knows a report by its first two keys, and looks for the third near the start.
  Json json{{"version", kReportFormatVersion},
            {"attncheck", result.attncheck},
            {"exit_code", exit_code(result)},
            {"partial", !result.stopped_early.empty() || !result.missing.empty()},
            {"cases", tally.judged()},
            {"judged_share", tally.judged_share()}};
  json.update(MemberWriter::json_of(result));
  json.update({{"versions", texts_json(result.versions)},
               {"declaration", declaration_json(result.replay_options)},
               {"not_judged", reasons},
               {"sampled", {{"cases", tally.sampled}, {"share_of_rows", tally.sampled_share()}}},
               {"error_over_bound", ratios},
               {"error_histograms", histograms},
               {"unjudged_elements", unjudged},
               {"unjudged_files", files_json(result.unjudged_files)},
               {"known", known},
               {"findings", findings}});
  return json;
}

}  // namespace attncheck
