#include "fuzz/generate/size_classes.hpp"

#include <fmt/format.h>

namespace attncheck {
namespace {

using Range = SizeClass::Range;

std::string as_condition(std::string_view name, Range range) {
  if (range.first == range.last) return fmt::format("{}={}", name, range.first);
  return fmt::format("{}={}..{}", name, range.first,
                     range.last < INT32_MAX ? std::to_string(range.last) : "");
}

// The ranges that each start at one of `starts`.
std::vector<Range> cut_at(const std::vector<Index>& starts) {
  std::vector<Range> ranges;
  for (const Index start : starts) {
    if (!ranges.empty()) ranges.back().last = start - 1;
    ranges.push_back({start});
  }
  return ranges;
}

std::vector<SizeClass> make_size_classes() {
  std::vector<SizeClass> classes;
  const auto add_axis = [&](const char* name, Range SizeClass::*axis, bool attention_only,
                            const std::vector<Index>& starts) {
    for (const Range range : cut_at(starts))
      classes.emplace_back(SizeClass{.label = as_condition(name, range), .attention_only = attention_only}).*
          axis = range;
  };
  const std::vector<Index> lengths{1, 2, 9, 65, 513, 2049, 32768};
  add_axis("q_len", &SizeClass::q_len, false, lengths);
  add_axis("kv_len", &SizeClass::kv_len, true, lengths);
  add_axis("head_dim", &SizeClass::head_dim, false, {1, 8, 33, 65, 129, 257});
  add_axis("mesh", &SizeClass::mesh, true, {1, 2, 3, 5, 9, 17});
  add_axis("batch", &SizeClass::batch, false, {1, 2, 9});
  add_axis("group", &SizeClass::group, true, {1, 2, 4, 9, 17});

  const std::array<SizeClass, 4> loads{
      {{.label = "prefill", .q_len = {513}, .kv_len = {513}},
       {.label = "chunked prefill", .q_len = {64, 1023}, .kv_len = {1024}},
       {.label = "long decode", .q_len = {1, 8}, .kv_len = {4096}},
       {.label = "batched decode", .batch = {9}, .q_len = {1, 8}, .kv_len = {1025}}}};
  for (const SizeClass& load : loads) {
    for (const Range group : cut_at({1, 2, 9})) {
      for (const Range head_dim : cut_at({33, 65})) {
        SizeClass& joint = classes.emplace_back(load);
        joint.label +=
            fmt::format(" with {} {}", as_condition("group", group), as_condition("head_dim", head_dim));
        joint.group = group;
        joint.head_dim = head_dim;
      }
    }
  }
  return classes;
}

bool has_size_in(const SizeSet& set, Range range) {
  const std::optional<Index> size = set.at_least(range.first);
  return size && *size <= range.last;
}

}  // namespace

bool SizeClass::contains(const Case& c) const {
  if (!batch.contains(c.batch) || !q_len.contains(c.q_len) || !head_dim.contains(c.head_dim)) return false;
  if (c.op != Op::kAttention) return !attention_only;
  return group.contains(c.heads / c.kv_heads) && kv_len.contains(c.kv_len) && mesh.contains(c.mesh);
}

bool SizeClass::is_declared(const Declaration& declaration) const {
  const auto has_common_sizes = [&](const OpDeclaration& op) {
    return op.offered && has_size_in(op.q_lengths, q_len) && has_size_in(op.head_dims, head_dim);
  };
  const OpDeclaration& d = declaration.attention;
  const bool lengths_differ = q_len.last < kv_len.first || kv_len.last < q_len.first;
  return (!attention_only && (has_common_sizes(declaration.rope) || has_common_sizes(declaration.rope_qk) ||
                              (batch.first == 1 && has_common_sizes(declaration.merge)))) ||
         (has_common_sizes(d) && has_size_in(d.kv_lengths, kv_len) && has_size_in(d.meshes, mesh) &&
          (group.first == 1 || d.has(ATTNCHECK_GQA)) && (!lengths_differ || d.has(ATTNCHECK_CROSS)));
}

std::span<const SizeClass> size_classes() {
  static const std::vector<SizeClass> classes = make_size_classes();
  return classes;
}

}  // namespace attncheck
