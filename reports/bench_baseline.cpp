#include "reports/bench_baseline.hpp"

#include <fmt/format.h>

#include "fuzz/case/json_text.hpp"
#include "reference/bad_input.hpp"
#include "reports/bench_table.hpp"

namespace attncheck {
namespace {

constexpr int kBaselineFormatVersion = 1;
constexpr size_t kLargestBaseline = size_t{64} << 20;

std::string timing_key(const std::string& kernel, const std::string& device, const Case& c,
                       const std::string& pass) {
  return fmt::format("{} on {}, {} of {}", kernel, device, pass, problem_text(c));
}

// Calls visit(row, contestant, pass) for each time that was measured.
template <class Visit>
void for_each_timing(const BenchResult& result, const Visit& visit) {
  for (const BenchRow& row : result.rows) {
    for (size_t n = 0; n < row.entries.size(); ++n) {
      for (size_t pass = 0; pass < row.entries[n].passes.size(); ++pass) visit(row, n, pass);
    }
  }
}

}  // namespace

Json bench_json(const BenchResult& result) {
  Json timings = Json::array();
  for_each_timing(result, [&](const BenchRow& row, size_t n, size_t pass) {
    const Timing& timing = row.entries[n].passes[pass];
    timings.push_back({{"kernel", result.names[n]},
                       {"device", result.devices[n]},
                       {"pattern", row.problem.pattern},
                       {"case", to_json(CaseFile{row.problem.subject})},
                       {"pass", kTimedPassNames[pass]},
                       {"seconds", timing.median},
                       {"spread", timing.spread},
                       {"rate", rate_of(row.problem.subject, pass, timing)},
                       {"unit", rate_unit(row.problem.subject)}});
  });
  return {{"version", kBaselineFormatVersion}, {"timings", timings}};
}

Baseline::Baseline(const std::filesystem::path& path) {
  try {
    const Json json = parse_json(read_text_file(path, kLargestBaseline));
    if (!json.contains("version")) throw BadInput("not a file that bench --save wrote: it has no version");
    require_version(json, "baselines", kBaselineFormatVersion);
    for (const Json& timing : json.at("timings")) {
      const auto text = [&](const char* key) { return timing.at(key).get<std::string>(); };
      timings_[timing_key(text("kernel"), text("device"), case_file_from(timing.at("case")).subject,
                          text("pass"))] = {timing.at("seconds").get<double>(),
                                            timing.at("spread").get<double>()};
    }
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("{}: {}", path.string(), error.what()));
  } catch (const Json::exception& error) {
    throw BadInput(fmt::format("{}: not a file that bench --save wrote: {}", path.string(), error.what()));
  }
}

Baseline::Comparison Baseline::compare(const BenchResult& result) const {
  Comparison comparison;
  for (size_t n = 0; n < result.names.size(); ++n) {
    const Index earlier = comparison.compared;
    for (const BenchRow& row : result.rows) {
      const std::vector<Timing>& passes = row.entries[n].passes;
      // The key is the same with and without gradients, and this run may not have asked for them.
      for (size_t pass = 0; pass < (row.problem.subject.backward ? kTimedPassNames.size() : 1); ++pass) {
        const auto before = timings_.find(
            timing_key(result.names[n], result.devices[n], row.problem.subject, kTimedPassNames[pass]));
        if (before == timings_.end()) continue;
        if (pass >= passes.size()) {
          comparison.gaps.push_back(before->first + " has no time any more");
          continue;
        }
        ++comparison.compared;
        if (!is_slowdown(before->second, passes[pass])) continue;
        comparison.slowdowns.push_back(fmt::format("{}: {:.4f} ms, was {:.4f} ms", before->first,
                                                   1e3 * passes[pass].median, 1e3 * before->second.median));
      }
    }
    if (comparison.compared == earlier) {
      comparison.gaps.push_back(
          fmt::format("no time of {} on {} was compared", result.names[n], result.devices[n]));
    }
  }
  return comparison;
}

}  // namespace attncheck
