#include "fuzz/storage/slots.hpp"

#include <numeric>
#include <set>
#include <utility>

namespace attncheck {
namespace {

std::vector<Index> counting_from(Index first, Index count) {
  std::vector<Index> numbers(static_cast<size_t>(count));
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

}  // namespace

Slots dense_slots(std::span<const Index> lengths, Index padded_length) {
  Slots slots{std::ssize(lengths), padded_length, {}};
  for (const Index length : lengths)
    slots.of.push_back(counting_from(std::ssize(slots.of) * padded_length, length));
  return slots;
}

Slots packed_slots(std::span<const Index> lengths, Index tokens) {
  Slots slots{1, tokens, {}};
  Index first = 0;
  for (const Index length : lengths)
    slots.of.push_back(counting_from(std::exchange(first, first + length), length));
  return slots;
}

PagePool::PagePool(const PageTable& ids_by_sequence, Index least_pages) : table(ids_by_sequence) {
  std::set<Index> used;
  for (const std::vector<Index>& row : table) used.insert(row.begin(), row.end());
  // Kernels send masked loads to page 0, and an index of -1 may wrap round to the last.
  const Index pages = std::max(least_pages, (used.empty() ? 0 : *used.rbegin() + 1) + 2);
  if (least_pages > 0 || pages <= 2 * std::ssize(used) + 16) {
    ids = counting_from(0, pages);
  } else {
    std::set<Index> filled{0, 1, pages - 1};
    for (const Index id : used) filled.insert({id, id + 1});
    ids.assign(filled.begin(), filled.end());
  }
  for (std::vector<Index>& row : table) {
    for (Index& page : row) page = std::ranges::lower_bound(ids, page) - ids.begin();
  }
  for (Index place = 0; place < std::ssize(ids); ++place) {
    if (!used.contains(ids[place])) free.push_back(place);
  }
}

void PagePool::compact(Index gap) {
  ids = counting_from(0, std::ssize(ids));
  ids.back() += gap;
}

Slots PagePool::slots(std::span<const Sequence> sequences, Index page_size) const {
  Slots slots{std::ssize(ids), page_size, {}};
  for (size_t b = 0; b < sequences.size(); ++b) {
    std::vector<Index>& own = slots.of.emplace_back(static_cast<size_t>(sequences[b].paged));
    for (Index n = 0; n < std::ssize(own); ++n) own[n] = table[b][n / page_size] * page_size + n % page_size;
  }
  return slots;
}

}  // namespace attncheck
