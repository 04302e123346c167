#include "fuzz/isolate/page_numbers.hpp"

#include <set>

#include "fuzz/case/features/page_table.hpp"

namespace attncheck {

Statement page_number_cause(const Case& failing, const Probe& probe) {
  if (!failing.is_paged()) return {};
  const PageTable table = page_table_for(failing, sequences_of(failing));
  std::set<Index> ids;
  for (const std::vector<Index>& row : table) ids.insert(row.begin(), row.end());
  if (ids.empty() || *ids.rbegin() < std::ssize(ids) + 1024) return {};

  // The pages keep their order.
  const auto fails_from = [&](Index first) -> std::optional<bool> {
    Case c = failing;
    c.listed_pages = table;
    for (std::vector<Index>& row : c.listed_pages) {
      for (Index& page : row) page = first + std::distance(ids.begin(), ids.find(page));
    }
    c.page_table = nearest_recipe(c, c.listed_pages);
    const std::optional<Trial> trial = probe(canonical(c));
    return trial ? std::optional(trial->failed) : std::nullopt;
  };
  if (fails_from(1) != false) return {};
  // A stride in bytes, or of a pool that holds both K and V, wraps before this many elements.
  const Index page_elements =
      failing.page_size * failing.kv_heads * std::max(failing.head_dim, failing.v_head_dim);
  const auto is_near = [&](Index page) { return page * page_elements < Index{1} << 28; };
  for (const int bits : {15, 16}) {
    const Index page = Index{1} << bits;
    if (is_near(page) && fails_from(page) == true)
      return fails_from(page - std::ssize(ids)) == false ? Statement("page-id-too-narrow"_id, bits)
                                                         : Statement();
  }
  return is_near(*ids.rbegin()) ? Statement() : Statement("pool-offset-too-narrow"_id);
}

}  // namespace attncheck
