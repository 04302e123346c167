// One machine's share of a campaign's generated cases.
#pragma once

#include <algorithm>
#include <cstdint>

namespace attncheck {

// Cases come in runs that need one compile. Shard I takes the runs whose number leaves I when divided by N.
struct Share {
  uint64_t shard = 0, shards = 1;
  uint64_t run_length = 1;

  // The campaign's number for the share's `own`th case.
  constexpr uint64_t case_number(uint64_t own) const {
    return (own / run_length * shards + shard) * run_length + own % run_length;
  }

  // How many of the campaign's first `total` cases are the share's.
  constexpr uint64_t count_among(uint64_t total) const {
    const uint64_t round = run_length * shards;
    const uint64_t start = shard * run_length;
    return total / round * run_length + std::clamp(total % round, start, start + run_length) - start;
  }
};

}  // namespace attncheck
