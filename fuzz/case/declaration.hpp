// What a kernel says it supports, as a plain value with the header's defaults filled in.
#pragma once

#include <attncheck/plugin.h>

#include <string>
#include <utility>
#include <vector>

#include "fuzz/case/where.hpp"
#include "reference/attention.hpp"

namespace attncheck {

struct SizeSet {
  std::vector<std::array<Index, 3>> ranges;  // first, last, step

  static SizeSet any() { return {{{1, INT32_MAX, 1}}}; }

  bool contains(Index size) const { return at_least(size) == size; }
  std::optional<Index> at_least(Index size) const;
  std::optional<Index> at_most(Index size) const;
};

// The header's sets have one bit for each choice, in the order of the case's enums.
template <class Enum>
constexpr uint32_t bit_of(Enum choice) {
  return 1U << static_cast<uint32_t>(choice);
}

template <class Enum>
constexpr bool in_set(uint32_t set, Enum choice) {
  return (set & bit_of(choice)) != 0;
}

// One operation of one kernel. What belongs to another operation stays at its default.
struct OpDeclaration {
  bool offered = false, backward = false;
  uint64_t features = 0;
  uint32_t dtypes = 0;
  uint32_t side_dtypes = 0;        // of the bias or the tables; 0 means the main type
  SizeSet head_dims, v_head_dims;  // no v_head_dims means Dv = D
  SizeSet q_lengths = SizeSet::any(), kv_lengths = SizeSet::any(), meshes{{{1, 1, 1}}};
  uint32_t layouts = 1, causal_aligns = 1, roundings = 1, pairings = 1, exchanges = 1, shard_orders = 1;
  std::array<uint32_t, kViewMembers.size()> strided{};
  Index align = 1;
  uint32_t empty_rows = 0, empty_lse = 0, lse_base = 0, precision = 0, sharding = 0;
  std::vector<std::string> configs, compiles_on;
  DeclaredConditions where;
  uint32_t q_storages = 1, kv_storages = 1;
  SizeSet page_sizes{{{16, 16, 1}}};
  // `dtypes` has the results' types. Q has one of `plain_dtypes`, or one of `q_dtypes` with `out_dtype`.
  uint32_t plain_dtypes = ~0U, q_dtypes = 0, out_dtype = ATTNCHECK_BF16, kv_dtypes = ATTNCHECK_KV_SAME;
  uint32_t scales = 0;
  bool scales_q = true;
  bool lengths_divide = false;  // no shard may need padding
  bool merged_heads = false;    // RoPE's x and out must be able to take the shape [B, T, H * D]
  uint32_t forms = 0;           // of RoPE on Q and K

  bool has(uint64_t feature) const { return (features & feature) != 0; }
  bool takes_side_type(const Case& c, DType type) const {
    return side_dtypes == 0 ? type == c.dtype : in_set(side_dtypes, type);
  }
  // The ATTNCHECK_STRIDED_ level of a view.
  uint32_t level_of(View Case::*view) const {
    return strided[std::ranges::find(kViewMembers, view) - kViewMembers.begin()];
  }
  Model model() const;
};

struct Declaration {
  std::string name, description;
  bool on_gpu = false, deterministic = false, zeroed_outputs = false;
  OpDeclaration attention, rope, rope_qk, merge;
  bool in_python = false;
  Index processes = 1;                                        // that each worker keeps busy
  std::vector<std::pair<std::string, std::string>> versions;  // of the libraries behind the kernel

  bool starts_slowly() const { return on_gpu || in_python; }
  bool compiles() const {
    return std::ranges::any_of(kOps, [&](Op op) { return !of(op).compiles_on.empty(); });
  }

  const OpDeclaration& of(Op op) const;
  OpDeclaration& of(Op op) { return const_cast<OpDeclaration&>(std::as_const(*this).of(op)); }
};

// What the lengths of a case must be multiples of.
Index length_step(const OpDeclaration& declared, const Case& c);

// Equal for two cases if the kernel runs them without compiling in between. "" if it never compiles.
std::string compile_key(const Declaration& declaration, const Case& c);

// The least ATTNCHECK_STRIDED_ level that includes the view.
uint32_t strided_level(View view);

// The case field that the kernel did not declare, or nullptr if it declared them all.
const char* undeclared_field(const Declaration& declaration, const Case& c);

// A case with as many queries as keys may name any alignment, but one that is made from it needs the
// kernel's.
Case in_declared_alignment(const Declaration& declaration, Case c);

// The case in the kernel's own layout and RoPE rounding, and, where it has the default ones, in the kernel's
// exchange and shard order. No input value changes, except that `shard-levels` follows the shards.
Case in_conventions_of(const Declaration& declaration, Case c);

}  // namespace attncheck
