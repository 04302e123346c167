// Lists of the slots that each query sees.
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
}

}  // namespace attncheck::kernels
