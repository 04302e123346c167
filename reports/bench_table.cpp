#include "reports/bench_table.hpp"

#include <fmt/format.h>

#include <cmath>

#include "fuzz/cases/json_text.hpp"
#include "reference/bad_input.hpp"
#include "reference/fields.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

constexpr int kBaselineFormatVersion = 1;
constexpr size_t kLargestBaseline = size_t{64} << 20;
constexpr std::array kPassNames{"forward", "backward"};

// TFLOP/s, with the backward pass counted as 2.5 forward ones, or GB/s.
double rate_of(const Case& c, size_t pass, const Timing& timing) {
  return work_of(c) * (pass == 1 ? 2.5 : 1) / timing.median / (c.op == Op::kRope ? 1e9 : 1e12);
}

const char* unit_of(const Case& c) { return c.op == Op::kRope ? "GB/s" : "TFLOP/s"; }

// Without the fields that only say how it is judged.
std::string problem_text(Case c) {
  c.judged_rows.reset();
  c.backward = false;
  return describe(canonical(c));
}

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

class GeometricMean {
 public:
  void add(double value) {
    log_sum_ += std::log(value);
    ++count_;
  }
  bool empty() const { return count_ == 0; }
  double value() const { return std::exp(log_sum_ / count_); }

 private:
  double log_sum_ = 0, count_ = 0;
};

}  // namespace

std::string bench_heading(const BenchResult& result) {
  std::string text;
  for (size_t n = 0; n < result.kernels.size(); ++n)
    text += printable(fmt::format("{} runs on {}.", result.kernels[n], result.devices[n])) + "\n";
  return text + "Each time is a median, with the interquartile range as a share of it.\n";
}

std::string bench_lines(const BenchResult& result, const BenchRow& row) {
  const Case& c = row.problem.subject;
  std::string text = fmt::format("\n{}\n", problem_text(c));
  for (size_t n = 0; n < row.entries.size(); ++n) {
    const auto& [verdict, passes] = row.entries[n];
    text += fmt::format("  {:<16}", printable(result.kernels[n]));
    if (passes.empty())
      text += fmt::format(" {}: {}", verdict.failed() ? "WRONG, so not timed" : "not judged, so not timed",
                          printable(verdict.detail));
    for (size_t pass = 0; pass < passes.size(); ++pass) {
      const Timing& timing = passes[pass];
      text += fmt::format("  {} {:9.4f} ms {:4.1f}% {:8.4g} {}", kPassNames[pass], 1e3 * timing.median,
                          100 * timing.spread / timing.median, rate_of(c, pass, timing), unit_of(c));
    }
    text += "\n";
  }
  return text;
}

std::string bench_means(const BenchResult& result) {
  struct Means {
    GeometricMean rate, speed;
  };
  std::map<std::tuple<std::string, std::string, size_t, size_t>, Means> means;
  for_each_timing(result, [&](const BenchRow& row, size_t n, size_t pass) {
    const Timing& timing = row.entries[n].passes[pass];
    Means& own = means[{row.problem.pattern, unit_of(row.problem.subject), pass, n}];
    own.rate.add(rate_of(row.problem.subject, pass, timing));
    if (n > 0 && pass < row.entries[0].passes.size())
      own.speed.add(row.entries[0].passes[pass].median / timing.median);
  });
  std::string text = means.empty() ? "" : "\nGeometric means\n";
  for (const auto& [key, own] : means) {
    const auto& [pattern, unit, pass, n] = key;
    text += fmt::format("  {:<12} {:<8} {:<16} {:8.4g} {}", printable(pattern), kPassNames[pass],
                        printable(result.kernels[n]), own.rate.value(), unit);
    text += own.speed.empty() ? "\n"
                              : fmt::format(", {:.3g} times the speed of {}\n", own.speed.value(),
                                            printable(result.kernels[0]));
  }
  return text;
}

Json bench_json(const BenchResult& result) {
  Json timings = Json::array();
  for_each_timing(result, [&](const BenchRow& row, size_t n, size_t pass) {
    const Timing& timing = row.entries[n].passes[pass];
    timings.push_back({{"kernel", result.kernels[n]},
                       {"device", result.devices[n]},
                       {"pattern", row.problem.pattern},
                       {"case", to_json(CaseFile{row.problem.subject})},
                       {"pass", kPassNames[pass]},
                       {"seconds", timing.median},
                       {"spread", timing.spread}});
  });
  return {{"version", kBaselineFormatVersion}, {"timings", timings}};
}

Baseline::Baseline(const std::filesystem::path& path) {
  try {
    const Json json = parse_json(read_text_file(path, kLargestBaseline));
    if (json.at("version") != kBaselineFormatVersion)
      throw BadInput(fmt::format("this attncheck reads baselines of version {}", kBaselineFormatVersion));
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
  for_each_timing(result, [&](const BenchRow& row, size_t n, size_t pass) {
    const auto before = timings_.find(
        timing_key(result.kernels[n], result.devices[n], row.problem.subject, kPassNames[pass]));
    if (before == timings_.end()) return;
    ++comparison.compared;
    const Timing& now = row.entries[n].passes[pass];
    if (!is_slowdown(before->second, now)) return;
    comparison.slowdowns.push_back(fmt::format("{}: {:.4f} ms, was {:.4f} ms", before->first,
                                               1e3 * now.median, 1e3 * before->second.median));
  });
  return comparison;
}

}  // namespace attncheck
