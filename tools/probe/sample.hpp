// The small cases that a kernel is measured on.
#pragma once

#include "fuzz/campaign/campaign.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/generate/generator.hpp"

namespace attncheck {

// Case `index` of the plan's gate as a single call, unless it is large: measuring repeats it many times.
inline std::optional<Case> small_case(const Plan& plan, const Declaration& declaration, uint64_t index) {
  constexpr double kMostWork = 4e6;
  const Scope scope{declaration, plan.where};
  std::optional<Case> c = generate_case(scope, plan.seed, index);
  if (!c) return c;
  c->primed = false;
  c->calls = 1;
  // Some kernels take no small case at all.
  Case least = *c;
  least.batch = least.heads = least.kv_heads = 1;
  least.q_len = declaration.of(c->op).q_lengths.at_least(1).value_or(1);
  least.kv_len = declaration.of(c->op).kv_lengths.at_least(1).value_or(1);
  const bool is_small = plain_work(*c, 16) <= std::max(kMostWork, 4 * plain_work(least, 16));
  return is_small ? std::optional(canonical(*c)) : std::nullopt;
}

// As arguments of the decorator. A convention that no case tells is left out.
std::vector<std::string> measure_conventions(const Plan& plan, Worker& worker);

}  // namespace attncheck
