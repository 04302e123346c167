// What `attncheck bench` prints, and the file that it saves as a baseline.
#pragma once

#include <filesystem>
#include <map>

#include "fuzz/bench/bench.hpp"
#include "fuzz/cases/case_file.hpp"

namespace attncheck {

struct BenchResult {
  std::vector<std::string> kernels, devices;
  std::vector<BenchRow> rows;
};

std::string bench_heading(const BenchResult& result);
std::string bench_lines(const BenchResult& result, const BenchRow& row);
// For each pattern, the geometric means of each kernel's rate, and of its speed over the first kernel's.
std::string bench_means(const BenchResult& result);

Json bench_json(const BenchResult& result);

class Baseline {
 public:
  // Throws BadInput unless it is a file that bench_json wrote.
  explicit Baseline(const std::filesystem::path& path);

  struct Comparison {
    Index compared = 0;
    std::vector<std::string> slowdowns;
  };

  // Times are compared where the kernel's name, the device, the case and the pass are the same.
  Comparison compare(const BenchResult& result) const;

 private:
  std::map<std::string, Timing> timings_;
};

}  // namespace attncheck
