// Plans for a paged cache that are kept for too long.
#include <array>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

using PlanKey = std::array<int64_t, 7>;

PlanKey plan_key_of(const Call& call) {
  return {sequence_count(call),     call.q.shape[2],       call.k.shape[0], call.k.shape[2],
          call.page_table.shape[1], call.key_indices.rank, call.k_new.rank};
}

struct PlanKeepsLengths : Serving {
  using Serving::Serving;
  std::vector<Sequence> plan(const Call& call) const override {
    if (!is_paged(call)) return Serving::plan(call);
    if (plan_key_of(call) != made_for) kept = Serving::plan(call);
    made_for = plan_key_of(call);
    return kept;
  }
  mutable PlanKey made_for{};
  mutable std::vector<Sequence> kept;
};

// The table is copied to the device again only when a length or a shape has changed.
struct PlanKeepsPages : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (!present(call.page_table)) return call;
    const auto entries = [](const attncheck_tensor& list) {
      const auto* first = static_cast<const int32_t*>(list.data);
      return std::vector<int32_t>(first, first + element_count(list));
    };
    const std::pair key{plan_key_of(call), entries(call.kv_lens)};
    if (key != made_for) table = entries(call.page_table);
    made_for = key;
    call.page_table.data = table.data();
    return call;
  }
  mutable std::pair<PlanKey, std::vector<int32_t>> made_for;
  mutable std::vector<int32_t> table;
};

}  // namespace

void add_plan_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<PlanKeepsLengths>(
      "plan-keeps-lengths",
      "the plan is made again only when a shape changes, and keeps old lengths and pages"));
  catalogue.add(cache_listing<PlanKeepsPages>(
      "plan-keeps-pages", "the table is read again only when a shape or a length changes"));
}

}  // namespace attncheck::kernels
