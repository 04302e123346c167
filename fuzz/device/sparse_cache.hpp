// Keeps a GPU's sparse blocks for later cases. Mapping one takes several driver calls, and each holds a lock
// that all workers share.
#pragma once

#include <algorithm>
#include <functional>
#include <list>
#include <vector>

#include "fuzz/device/device.hpp"

namespace attncheck {

class SparseCache {
 public:
  using Allocate = std::function<Block(size_t bytes, std::span<const Extent> extents)>;

  explicit SparseCache(size_t most_mapped_bytes) : most_mapped_bytes_(most_mapped_bytes) {}

  // A block of that very layout which nobody holds, or else a new one.
  Block get(size_t bytes, std::span<const Extent> extents, const Allocate& allocate) {
    Entry wanted{{bytes}};
    for (const Extent& extent : extents) {
      wanted.layout.insert(wanted.layout.end(), {extent.offset, extent.bytes});
      wanted.mapped_bytes += extent.bytes;
    }
    const auto idle = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.block.use_count() == 1 && entry.layout == wanted.layout;
    });
    if (idle != entries_.end()) {
      entries_.splice(entries_.end(), entries_, idle);
      return idle->block;
    }
    if (wanted.mapped_bytes > most_mapped_bytes_) return allocate(bytes, extents);

    for (; mapped_bytes_ + wanted.mapped_bytes > most_mapped_bytes_; entries_.pop_front())
      mapped_bytes_ -= entries_.front().mapped_bytes;
    wanted.block = allocate(bytes, extents);
    mapped_bytes_ += wanted.mapped_bytes;
    return entries_.emplace_back(std::move(wanted)).block;
  }

 private:
  struct Entry {
    std::vector<size_t> layout;
    size_t mapped_bytes = 0;
    Block block{};
  };

  std::list<Entry> entries_;  // the longest unused first
  size_t mapped_bytes_ = 0, most_mapped_bytes_;
};

}  // namespace attncheck
