#include "fuzz/case/features/page_table.hpp"

#include <numeric>
#include <set>

#include "fuzz/case/draws.hpp"
#include "fuzz/case/features/lengths.hpp"

namespace attncheck {
namespace {

constexpr Stream kPageStream{33};
constexpr Index kHighPage = 1 << 15, kFarElement = Index{1} << 31;

Index page_elements(const Case& c) { return c.page_size * c.kv_heads * c.head_dim; }

// Some pages stay free, among those in use.
std::vector<Index> shuffled_pages(const Draw& draw, Index used) {
  std::vector<Index> pages(static_cast<size_t>(used + used / 4 + 2));
  std::iota(pages.begin(), pages.end(), Index{0});
  for (Index n = std::ssize(pages) - 1; n > 0; --n) std::swap(pages[n], pages[draw[n].below(n + 1)]);
  return pages;
}

// Just past where a page's id leaves 15 or 16 bits, or the offset of its elements 31 or 32.
Index first_distant_page(const Case& c, const Draw& draw) {
  const Index wider = draw.below(2);
  const Index page =
      c.page_table == Pages::kHigh ? kHighPage << wider : ceil_div(kFarElement << wider, page_elements(c));
  // A slot's number stays within 31 bits, since key_indices hold those.
  return std::min(page, (Index{1} << 30) / c.page_size);
}

// Each sequence starts with some whole pages of an earlier one, as with a common prompt.
void share_prefixes(const Case& c, std::span<const Sequence> sequences, const Draw& draw, PageTable& table) {
  for (Index b = 1; b < std::ssize(table); ++b) {
    const Index other = draw[b].below(b);
    const Index whole = std::min(sequences[b].cached, sequences[other].cached) / c.page_size;
    std::copy_n(table[other].begin(), draw[b][0].one_in(2) ? whole : draw[b][1].below(whole + 1),
                table[b].begin());
  }
}

PageTable fitted_table(const Case& c, std::span<const Sequence> sequences) {
  PageTable table = c.listed_pages;
  Index fresh = 0;
  for (const std::vector<Index>& row : table) {
    for (const Index page : row) fresh = std::max(fresh, page + 1);
  }
  table.resize(sequences.size());
  for (size_t b = 0; b < table.size(); ++b) {
    const auto width = static_cast<size_t>(ceil_div(sequences[b].paged, c.page_size));
    while (table[b].size() < width) table[b].push_back(fresh++);
    table[b].resize(width);
  }
  return table;
}

}  // namespace

std::vector<Sequence> sequences_of(const Case& c, std::span<const Index> q_lens,
                                   std::span<const Index> kv_lens) {
  std::vector<Sequence> sequences;
  for (size_t b = 0; b < q_lens.size(); ++b) {
    const Index cached = c.new_keys ? std::max<Index>(0, kv_lens[b] - q_lens[b]) : kv_lens[b];
    sequences.push_back({q_lens[b], kv_lens[b], cached, c.appends ? kv_lens[b] : cached});
  }
  return sequences;
}

std::vector<Sequence> sequences_of(const Case& c) { return sequences_of(c, q_lengths(c), kv_lengths(c)); }

PageTable page_table_for(const Case& c, std::span<const Sequence> sequences) {
  if (!c.listed_pages.empty()) return fitted_table(c, sequences);
  PageTable table = fitted_table(c, sequences);
  if (c.page_table == Pages::kOrdered) return table;

  Index used = 0;
  for (const std::vector<Index>& row : table) used += std::ssize(row);
  const Draw draw(c.seed, kPageStream);
  const std::vector<Index> pages = shuffled_pages(draw[0], used);
  const Index distant = c.page_table >= Pages::kHigh ? first_distant_page(c, draw[1]) : 0;
  for (std::vector<Index>& row : table) {
    // Both ends of a row lie far out, since a mask may hide either.
    for (Index& page : row) {
      const bool stays_near = &page != &row.front() && &page != &row.back() && pages[page] % 4 == 0;
      page = pages[page] + (stays_near ? 0 : distant);
    }
  }
  if (c.page_table == Pages::kShared) share_prefixes(c, sequences, draw[2], table);
  return table;
}

Pages nearest_recipe(const Case& c, const PageTable& table) {
  std::vector<Index> pages;
  for (const std::vector<Index>& row : table) pages.insert(pages.end(), row.begin(), row.end());
  const std::set<Index> distinct(pages.begin(), pages.end());
  if (distinct.size() < pages.size()) return Pages::kShared;
  const Index last = distinct.empty() ? -1 : *distinct.rbegin();
  if (last >= kHighPage) return Pages::kHigh;
  if ((last + 1) * page_elements(c) > kFarElement) return Pages::kFar;
  return std::ranges::is_sorted(pages) && last + 1 == std::ssize(pages) ? Pages::kOrdered : Pages::kShuffled;
}

}  // namespace attncheck
