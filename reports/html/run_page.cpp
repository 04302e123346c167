#include "reports/html/run_page.hpp"

#include <fmt/ranges.h>

#include "fuzz/case/fields.hpp"
#include "reports/html/charts.hpp"
#include "reports/html/coverage.hpp"
#include "reports/html/pictures.hpp"
#include "reports/json_report.hpp"
#include "reports/phrases.hpp"

namespace attncheck {
namespace {

using Rows = std::vector<std::vector<Html>>;

Html counts(const Tally& tally) {
  const auto figure = [](Index count, const char* label, Tone tone) {
    return Figure{with_commas(count), label, count > 0 ? tone : Tone::kPlain};
  };
  std::vector figures{figure(tally.passed, "passed", Tone::kGood), figure(tally.failed, "failed", Tone::kBad),
                      figure(tally.inconclusive, "inconclusive", Tone::kWarning),
                      figure(tally.unsupported, "unsupported", Tone::kWarning)};
  if (tally.skipped > 0)
    figures.push_back(figure(tally.skipped, "skipped as likely to repeat a failure", Tone::kPlain));
  return key_figures(figures);
}

Html link(const std::string& path) { return html(R"(<a href="{0}">{0}</a>)", path); }

Html list_of(const std::vector<Finding>& findings) {
  if (findings.size() < 2) return {};
  Rows rows;
  for (const Finding& finding : findings) {
    rows.push_back({html(R"(<a href="#finding-{0}">{0}</a>)", rows.size() + 1),
                    html("{} in {}", name_of(finding.verdict.failure), finding.verdict.pass),
                    html("<code>{}</code>", describe(finding.file.subject)), with_commas(finding.failures)});
  }
  return panel("", table({">#", "Failure", "Smallest case", ">Cases"}, rows));
}

Html findings(const RunResult& result) {
  Html panels = list_of(result.findings);
  for (size_t index = 0; index < result.findings.size(); ++index) {
    const Finding& finding = result.findings[index];
    Html files = link(finding_path(finding, index));
    if (!finding.script.empty()) {
      files += html("<br>To show it without attncheck: {} and its tensors, {}", link(finding.script),
                    link(std::filesystem::path(finding.script).replace_extension(".safetensors")));
    }
    panels += html(
        R"(<article class="panel finding" id="finding-{0}"><h3>{0}. {1} in {2} <span class="aside">{3}</span></h3>)"
        "\n{4}<p class=\"label\">Case file: {5}</p></article>\n",
        index + 1, name_of(finding.verdict.failure), finding.verdict.pass,
        counted(finding.failures, "failed case"),
        finding_details(result, finding, index < kMostPicturedFindings), files);
  }
  return section("Findings", "", panels);
}

Html known_entries(const RunResult& result) {
  Rows rows;
  for (const KnownEntry& entry : result.known) {
    rows.push_back({entry.reason, name_of(entry.kind),
                    html("<code>{}</code>", fmt::format("{}", fmt::join(entry.where, " "))),
                    with_commas(entry.judged), known_state(result, entry)});
  }
  return section("Known findings", "These are counted, but do not fail the run.",
                 panel("", table({"Reason", "Kind", "Where", ">Judged", "State"}, rows)));
}

Html errors(const Tally& tally) {
  Html panels;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    const ErrorHistogram& bins = tally.error_histograms[output];
    const Index cases = tally.passed_with(output);
    if (cases == 0) continue;
    panels +=
        panel("", html(R"(<h3>{} <span class="aside">{}, largest {:.3f}</span></h3>{})", kOutputNames[output],
                       counted(cases, "case"), tally.error_over_bound[output], histogram(bins)));
  }
  std::string lead =
      "Each case that passed, by its largest error as a share of the bound. Above 1 it would have failed.";
  if (tally.sampled > 0) {
    lead += fmt::format(" In {}, a sample of {:.1f}% of the rows was judged.",
                        counted(tally.sampled, "large case"), 100 * tally.sampled_share());
  }
  if (const std::string unjudged = unjudged_elements_sentence(tally); !unjudged.empty())
    lead += " In these cases there was " + unjudged + ".";
  return section("Error over bound", lead, columns(panels));
}

Html paths_and_reasons(const Tally& tally) {
  Rows paths, reasons;
  for (const auto& [path, kinds] : tally.paths) {
    for (const auto& [kind, count] : kinds) paths.push_back({path, kind, with_commas(count)});
  }
  for (const auto& [reason, count] : tally.not_judged) reasons.push_back({with_commas(count), reason});
  return columns(panel("The kernel's code paths", table({"Path", "Call", ">Cases"}, paths)) +
                 panel("Not judged", table({">Cases", "Reason"}, reasons)));
}

Html about(const RunResult& result) {
  std::vector<std::pair<std::string, std::string>> list;
  const auto add = [&](const std::string& name, const std::string& value) {
    if (!value.empty()) list.emplace_back(name, value);
  };
  add("Kernel", result.kernel);
  add("Device", result.device);
  if (result.mode != Mode::kReplay) add("Seed", seeds_of(result));
  add("Shard", shard_name(result.selection));
  add("Only where", fmt::format("{}", fmt::join(result.selection.where, " ")));
  add("attncheck", ATTNCHECK_VERSION);
  for (const auto& [name, version] : result.versions) add(name, version);
  add("Digest", fmt::format("{:016x}", result.tally.digest));
  add("Exit code", std::to_string(exit_code(result)));

  Rows runs;
  for (const MergedRun& run : result.merged) {
    runs.push_back({run.folder, std::to_string(run.seed), shard_name(run.selection), run.device,
                    with_commas(run.judged), fmt::format("{:.1f}", run.seconds), run.stopped_early});
  }
  return section(
      "The run", "",
      panel("", facts(list)) + panel("Merged from", table({"Folder", ">Seed", ">Shard", "Device", ">Judged",
                                                           ">Seconds", "Stopped early, because"},
                                                          runs)));
}

}  // namespace

Html finding_details(const RunResult& result, const Finding& finding, bool with_pictures) {
  Html lines;
  for (const std::string& line : finding_lines(finding)) lines += html("<li>{}</li>\n", line);
  Html details = html("<p><code>{}</code></p><ul class=\"diagnosis\">\n{}</ul>\n",
                      describe(finding.file.subject), lines);
  if (with_pictures) details += pictures_html(finding.pictures);
  if (with_pictures && !finding.original_pictures.empty()) {
    details += html("<details open><summary>Before shrinking</summary><p><code>{}</code></p>{}</details>\n",
                    describe(finding.original), pictures_html(finding.original_pictures));
  }
  return details + copyable("Replay it (one click selects the command)", replay_command(result, finding)) +
         copyable("Or accept it, with this entry in a --known file", known_entry_text(finding));
}

Page page_for(ExitCode code, std::string title, std::string subtitle) {
  const Tone tone = code == kExitPassed ? Tone::kGood : code == kExitFinding ? Tone::kBad : Tone::kWarning;
  return {verdict_word(code), tone, std::move(title), std::move(subtitle)};
}

std::string run_page(const RunResult& result) {
  Page page = page_for(exit_code(result), fmt::format("{} {}", name_of(result.mode), result.kernel),
                       run_sentence(result));
  for (const std::string& line : warning_lines(result))
    page.body += notice(Tone::kWarning, "Warning: " + line);
  for (const std::string& line : result.untested) page.body += notice(Tone::kPlain, line);
  page.body += counts(result.tally) + notice(Tone::kPlain, "It " + share_sentence(result) + ".") +
               findings(result) + known_entries(result) + errors(result.tally) +
               section("Coverage", "Judged cases, by what they exercise.",
                       coverage_html(result.coverage, result.mode != Mode::kReplay) +
                           paths_and_reasons(result.tally)) +
               about(result);
  return page_text(page);
}

}  // namespace attncheck
