// The page of attncheck.watch(): a model's layers by error over bound, and the calls that failed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fuzz/protocol/picture.hpp"

namespace attncheck {

struct WatchedLayer {
  std::string name, op;
  int64_t calls = 0, failed = 0, unjudged = 0;
  std::optional<double> error_over_bound;  // the largest; none if no call was judged
};

struct WatchedFailure {
  std::string title;
  std::vector<std::string> lines;
  std::vector<Picture> pictures;
};

struct WatchReport {
  std::string verdict, summary;
  std::vector<WatchedLayer> layers;  // in the order of their first calls
  std::vector<WatchedFailure> failures;
  std::vector<std::string> notes;
};

std::string watch_page(const WatchReport& report);

}  // namespace attncheck
