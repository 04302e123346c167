// K and V lie in pools of pages, and a table says which each sequence has.
#include <map>

#include "fuzz/case/features/page_table.hpp"
#include "fuzz/case/features/serving.hpp"

namespace attncheck {
namespace {

constexpr Index kLargestPage = 1 << 16;

bool is_paged(const Case& c) { return c.is_paged(); }

std::vector<Index> page_counts(const Case& c) {
  std::vector<Index> counts;
  for (const Sequence& sequence : sequences_of(c)) counts.push_back(ceil_div(sequence.paged, c.page_size));
  return counts;
}

PageTable table_of(const Case& c) { return page_table_for(c, sequences_of(c)); }

std::vector<Field> paged_fields() {
  using Row = FieldBuilder;
  const auto name_recipe = [](Case& c) { c.page_table = nearest_recipe(c, c.listed_pages); };
  return {Row("page_size", &Case::page_size).from(1, kLargestPage).attention(is_paged),
          Row("page_table", &Case::page_table, {"ordered", "shuffled", "shared", "high", "far"})
              .attention(is_paged)
              .or_listed(Field::Table{&Case::listed_pages, page_counts, table_of, name_recipe}),
          Row("spare_entries", &Case::spare_entries).from(0, kLargestPage).attention(is_paged),
          Row("unused_entries", &Case::unused_entries, {"valid", "any"}).attention(is_paged),
          Row("kv_pool", &Case::kv_pool, {"separate", "pages", "channels"}).attention([](const Case& c) {
            return c.is_paged() && !c.v_in_k;
          })};
}

bool appends_to_shared_page(const Case& c) {
  const std::vector<Sequence> sequences = sequences_of(c);
  std::map<Index, Index> users;
  for (const std::vector<Index>& row : c.listed_pages) {
    for (const Index page : row) ++users[page];
  }
  for (size_t b = 0; b < std::min(sequences.size(), c.listed_pages.size()); ++b) {
    const std::vector<Index>& row = c.listed_pages[b];
    for (Index n = sequences[b].cached / c.page_size; n < std::ssize(row); ++n) {
      if (users[row[n]] > 1) return true;
    }
  }
  return false;
}

// Where V's channels follow K's, both start at such a multiple.
bool keeps_alignment(const OpDeclaration& d, const Case& c) {
  const Index bytes = element_bytes(c.kv_dtype.value_or(c.dtype));
  const Index page = c.kv_pool == KvPool::kPages ? c.page_size * c.kv_heads : 1;
  return page * c.head_dim * bytes % d.align == 0 && page * c.v_head_dim * bytes % d.align == 0;
}

class PagedFeature : public StorageFeature {
 public:
  PagedFeature()
      : StorageFeature({"paged",
                        Kind::kStorage,
                        0,
                        {{"page_table", 0, {"page_size"}, {"block_table", "block_tables"}},
                         {"kv_indptr", 0, {"page_size"}, {"paged_kv_indptr"}, "kv_indices"},
                         {"kv_indices", 0, {"page_size"}, {"paged_kv_indices"}, "kv_indptr"},
                         {"last_page_len",
                          0,
                          {"page_size"},
                          {"kv_last_page_len", "paged_kv_last_page_len"},
                          "kv_indptr"}},
                        paged_fields(),
                        {index_table("page_table", offsetof(attncheck_attention, page_table)),
                         index_list("kv_indptr", offsetof(attncheck_attention, kv_indptr)),
                         index_list("kv_indices", offsetof(attncheck_attention, kv_indices)),
                         index_list("last_page_len", offsetof(attncheck_attention, last_page_len))},
                        {},
                        {{"any_unused_entries", ATTNCHECK_ANY_UNUSED_ENTRIES}},
                        {},
                        {"backward", "mesh"}}) {}

  bool is_used(const Case& c) const override { return c.is_paged(); }
  bool is_declared(const OpDeclaration& d) const override { return in_set(d.kv_storages, Storage::kPaged); }
  bool is_required(const OpDeclaration& d, const Case& /*c*/) const override {
    return d.kv_storages == ATTNCHECK_STORAGE_PAGED;
  }

  void take_conventions(const OpDeclaration& d, Case& c) const override {
    if (!is_required(d, c) || c.is_paged() || c.backward || c.mesh > 1) return;
    c.kv_storage = Storage::kPaged;
    c.page_size = d.page_sizes.at_least(c.page_size).value_or(d.page_sizes.at_most(c.page_size).value_or(1));
  }

  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    if (!is_declared(d)) return "kv_storage";
    if (!d.page_sizes.contains(c.page_size)) return "page_size";
    if (c.unused_entries == UnusedEntries::kAny && !d.has(ATTNCHECK_ANY_UNUSED_ENTRIES))
      return "unused_entries";
    const bool takes_views = std::min(d.strided[1], d.strided[2]) >=
                             std::max<uint32_t>(ATTNCHECK_STRIDED_OUTER, strided_level(c.k_view));
    return c.kv_pool == KvPool::kSeparate || (takes_views && keeps_alignment(d, c)) ? nullptr : "kv_pool";
  }

  const char* contradiction(const Case& c) const override {
    // A case file could not hold these, as when shrinking has made the pages larger.
    for (const std::vector<Index>& row : c.listed_pages) {
      if (!row.empty() && std::ranges::max(row) * c.page_size > Index{3} << 29)
        return "a page lies too far into the pool";
    }
    if (!c.is_paged()) return nullptr;
    if (c.kv_pool == KvPool::kPages && c.v_head_dim != c.head_dim)
      return "K and V can alternate by pages only if their head dims are equal";
    if (c.batch * (c.page_size + c.spare_entries) >
        kMaxTensorElements / c.kv_heads / std::max(c.head_dim, c.v_head_dim))
      return "the pool would have more than 2^31 elements";
    return c.appends && c.page_table == Pages::kShared && appends_to_shared_page(c)
               ? "new keys cannot be appended to a page that is shared"
               : nullptr;
  }

  void draw(Dice& dice, const OpDeclaration& d, Index /*chance*/, Case& c) const override {
    const Index size = dice.weighted<Index>({{3, 1},
                                             {6, 16},
                                             {5, Index{1} << dice.between(1, 8)},
                                             {3, dice.between(2, 24)},
                                             {1, 16 * dice.between(3, 66)}});
    // Sizes that are listed come about equally often, however far apart they lie.
    const auto& [first, last, step] =
        d.page_sizes.ranges[dice.between(0, std::ssize(d.page_sizes.ranges) - 1)];
    c.page_size = dice.nearby({{{first, last, step}}}, size);
    c.page_table = dice.weighted<Pages>({{2, Pages::kOrdered},
                                         {20, Pages::kShuffled},
                                         {c.batch > 1 ? 6 : 0, Pages::kShared},
                                         {2, Pages::kHigh},
                                         {2, Pages::kFar}});
    if (dice.percent(50)) c.spare_entries = dice.log_between(1, 40);
    if (d.has(ATTNCHECK_ANY_UNUSED_ENTRIES) && dice.percent(60)) c.unused_entries = UnusedEntries::kAny;
    c.kv_pool = dice.weighted<KvPool>({{4, KvPool::kSeparate},
                                       {c.v_head_dim == c.head_dim ? 2 : 0, KvPool::kPages},
                                       {1, KvPool::kChannels}});
    if (undeclared_field(d, c) != nullptr) c.kv_pool = KvPool::kSeparate;
  }

  // Sequences that share a slot share its key.
  void adjust_values(const Case& c, AttentionProblem& p) const override {
    if (c.page_table != Pages::kShared) return;
    const std::vector<Sequence> sequences = sequences_of(c);
    const PageTable table = page_table_for(c, sequences);
    std::vector<Tensor<float>*> by_key{&p.k, &p.v};
    if (c.scales == Scales::kToken) by_key.insert(by_key.end(), {&p.k_scale, &p.v_scale});
    std::map<Index, std::pair<Index, Index>> first_users;
    for (Index b = 0; b < c.batch; ++b) {
      for (Index n = 0; n < sequences[b].cached; ++n) {
        const Index slot = table[b][n / c.page_size] * c.page_size + n % c.page_size;
        const auto [user, is_first] = first_users.try_emplace(slot, b, n);
        for (Index h = 0; h < c.kv_heads && !is_first; ++h) {
          for (Tensor<float>* tensor : by_key)
            std::copy_n(tensor->row(user->second.first, h, user->second.second), tensor->columns(),
                        tensor->row(b, h, n));
        }
      }
    }
  }

  Statement unusual_input(const Case& c) const override {
    return c.page_table == Pages::kFar ? "unusual-far-offsets"_id : Statement();
  }
};

}  // namespace

const Feature& paged_feature() {
  static const PagedFeature feature;
  return feature;
}

}  // namespace attncheck
