// The file of times that `bench --save` writes and `--baseline` reads.
#pragma once

#include <filesystem>
#include <map>

#include "fuzz/case/case_file.hpp"
#include "tools/bench/result.hpp"

namespace attncheck {

Json bench_json(const BenchResult& result);

class Baseline {
 public:
  // Throws BadInput unless it is a file that bench_json wrote.
  explicit Baseline(const std::filesystem::path& path);

  struct Comparison {
    Index compared = 0;
    std::vector<std::string> slowdowns;
    std::vector<std::string> gaps;  // times that this run has lost, and kernels that were compared on none
  };

  // Times are compared where the kernel's name, the device, the case and the pass are the same.
  Comparison compare(const BenchResult& result) const;

 private:
  std::map<std::string, Timing> timings_;
};

}  // namespace attncheck
