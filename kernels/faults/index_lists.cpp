// Lists of the slots that each query sees.
#include <algorithm>
#include <vector>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

struct NoneIsSlotZero : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    std::vector<int64_t> slots;
    for (const int32_t slot : index_list(call, b, i)) slots.push_back(std::max(slot, 0));
    return slots;
  }
};

struct ListEndsAtNone : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    const std::span<const int32_t> list = index_list(call, b, i);
    return {list.begin(), std::ranges::find(list, -1)};
  }
};

struct ListOfFirstQuery : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t /*i*/) const override {
    return Serving::listed_slots(call, b, 0);
  }
};

struct IndexListInWholeTiles : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    const std::span<const int32_t> list = index_list(call, b, i);
    std::vector<int64_t> slots;
    for (const int32_t slot : list.first(list.size() < 16 ? list.size() : list.size() / 16 * 16)) {
      if (slot >= 0) slots.push_back(slot);
    }
    return slots;
  }
};

// The loop is bounded by the number of real entries, as if they came first. Each is still tested for -1.
struct IndexCountAsLength : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    const size_t count = Serving::listed_slots(call, b, i).size();
    std::vector<int64_t> slots;
    for (const int32_t slot : index_list(call, b, i).first(count)) {
      if (slot >= 0) slots.push_back(slot);
    }
    return slots;
  }
};

// The check dates from when the entries were positions in a sequence.
struct IndexBoundedByLength : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    std::vector<int64_t> slots = Serving::listed_slots(call, b, i);
    std::erase_if(slots, [&](int64_t slot) { return slot >= call.max_kv_len; });
    return slots;
  }
};

// The mask is computed before the loop, and the addresses, which are clamped, inside it.
struct ValidityOfFirstTile : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    const std::span<const int32_t> list = index_list(call, b, i);
    std::vector<int64_t> slots;
    for (size_t n = 0; n < list.size(); ++n) {
      if (list[n % 16] >= 0) slots.push_back(std::max(list[n], 0));
    }
    return slots;
  }
};

struct IndexListsReadColumnMajor : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    const attncheck_tensor& lists = call.key_indices;
    const Place query = first_query(call, b) + i;
    const int64_t token = query.page * call.q.shape[2] + query.slot;
    std::vector<int64_t> slots;
    for (int64_t entry = 0; entry < lists.shape[1]; ++entry) {
      if (const int32_t slot = integer_at(lists, entry * lists.shape[0] + token); slot >= 0)
        slots.push_back(slot);
    }
    return slots;
  }
};

// The loader comes from a block-sparse kernel, whose neighbouring entries share a page.
struct IndexGroupsShareOnePage : Serving {
  using Serving::Serving;
  std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const override {
    const std::span<const int32_t> list = index_list(call, b, i);
    const int64_t page_size = call.k.shape[2];
    std::vector<int64_t> slots;
    for (int64_t page = -1, entry = 0; entry < std::ssize(list); ++entry) {
      if (entry % 8 == 0) page = -1;
      if (list[entry] < 0) continue;
      if (page < 0) page = list[entry] / page_size;
      slots.push_back(page * page_size + list[entry] % page_size);
    }
    return slots;
  }
};

}  // namespace

void add_index_list_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<NoneIsSlotZero>("index-none-is-slot-zero",
                                              "an entry of -1 is clamped to slot 0, and then not masked"));
  catalogue.add(cache_listing<ListEndsAtNone>("index-list-ends-at-none",
                                              "an index list is taken to end at its first -1"));
  catalogue.add(cache_listing<ListOfFirstQuery>(
      "index-list-of-first-query", "all of a sequence's queries use the first one's index list"));
  catalogue.add(cache_listing<IndexListInWholeTiles>(
      "index-list-in-whole-tiles", "an index list's entries after its last whole 16 are dropped"));
  catalogue.add(cache_listing<IndexCountAsLength>("index-count-as-length",
                                                  "an index list is read only as far as it has real entries, "
                                                  "so each -1 among them loses one from its end"));
  catalogue.add(
      cache_listing<IndexBoundedByLength>("index-bounded-by-max-kv-len",
                                          "an index list's entry is checked against max_kv_len, and not the "
                                          "pool's size, so slots from max_kv_len on are taken for none"));
  catalogue.add(cache_listing<ValidityOfFirstTile>(
      "index-validity-of-first-tile",
      "every tile of 16 entries of an index list is masked by the -1s of the first, so later real entries "
      "are lost, and later -1s are read as slot 0"));
  catalogue.add(cache_listing<IndexListsReadColumnMajor>(
      "index-lists-read-column-major",
      "the index lists of [T, k] are read as [k, T], so with several queries and several entries each query "
      "gets entries of the others' lists"));
  catalogue.add(cache_listing<IndexGroupsShareOnePage>(
      "index-groups-share-one-page",
      "each 8 entries of an index list take their page from the first real one among them, so those on "
      "other pages read their own slot of that page"));
}

}  // namespace attncheck::kernels
