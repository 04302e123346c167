#include "fuzz/runner/plugin.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <bit>
#include <cstring>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/precisions.hpp"
#include "fuzz/protocol/errors.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

using GetKernel = decltype(&attncheck_get_kernel);

constexpr uint32_t kFloatTypes = ATTNCHECK_BF16 | ATTNCHECK_FP16 | ATTNCHECK_FP32;
constexpr uint32_t kFp8Types = ATTNCHECK_E4M3 | ATTNCHECK_E5M2;
// A function that ignores its index would otherwise list kernels forever.
constexpr uint32_t kMostKernels = 1000;
constexpr size_t kLargestStruct = 1 << 16;
constexpr const char* kIfNewer =
    "They would go untested: if it was built with a newer plugin.h, judge it with a newer attncheck";

void require(bool holds, std::string_view rule) {
  if (!holds) throw Unavailable(fmt::format("the kernel's declaration is not valid: {}", rule));
}

void require_known(uint64_t bits, uint64_t last_known, std::string_view name) {
  const uint64_t unknown = bits & ~(2 * last_known - 1);
  require(unknown == 0, fmt::format("{} holds the unknown bits {:#x}. {}", name, unknown, kIfNewer));
}

// A struct from an older or newer header. Zero is the default of any field that we do not know.
template <class Struct>
Struct at_own_size(const Struct* theirs, std::string_view name) {
  Struct ours{};
  if (theirs == nullptr) return ours;
  require(theirs->size > 0, fmt::format("set size to sizeof({})", name));
  require(theirs->size <= kLargestStruct, fmt::format("set size to sizeof({})", name));
  const std::span bytes(reinterpret_cast<const unsigned char*>(theirs), theirs->size);
  require(std::ranges::all_of(bytes.subspan(std::min(bytes.size(), sizeof ours)),
                              [](unsigned char byte) { return byte == 0; }),
          fmt::format("{} sets fields past the {} bytes that are known. {}", name, sizeof ours, kIfNewer));
  std::memcpy(&ours, theirs, std::min(theirs->size, sizeof ours));
  return ours;
}

SizeSet read_sizes(const attncheck_sizes& sizes, std::string_view name, Index most, SizeSet fallback) {
  if (sizes.count == 0) return fallback;
  require(sizes.ranges != nullptr, fmt::format("{} has a count but no ranges", name));
  SizeSet set;
  for (const attncheck_range& range : std::span(sizes.ranges, sizes.count)) {
    require(range.first >= 1 && range.first <= range.last && range.step >= 0,
            fmt::format("{} needs ranges with 1 <= first <= last", name));
    require(range.first <= most,
            fmt::format("{} holds {}, which would go untested: the largest is {}", name, range.first, most));
    set.ranges.push_back({range.first, std::min(range.last, most), std::clamp<Index>(range.step, 1, most)});
  }
  return set;
}

uint32_t read_set(uint32_t set, uint32_t all, std::string_view name) {
  require_known(set, std::bit_floor(all), name);
  return set == 0 ? 1 : set;
}

void require_known_views(const OpDeclaration& op) {
  require(std::ranges::max(op.strided) <= ATTNCHECK_STRIDED_ANY, "a strided_ field holds an unknown level");
}

template <class Struct>
OpDeclaration read_common(const Struct& d, uint32_t side_dtypes) {
  require(d.dtypes != 0 && ((d.dtypes | side_dtypes) & ~kFloatTypes) == 0,
          "dtypes must hold ATTNCHECK_BF16, ATTNCHECK_FP16 or ATTNCHECK_FP32");
  require(d.align == 0 || (std::has_single_bit(d.align) && d.align <= 256),
          "align must be a power of two, up to 256");
  OpDeclaration op;
  op.offered = true;
  op.dtypes = d.dtypes;
  op.side_dtypes = side_dtypes;
  op.align = std::max<Index>(1, d.align);
  for (const char* const* name = d.configs; name != nullptr && *name != nullptr; ++name)
    op.configs.emplace_back(*name);
  for (const char* const* name = d.compiles_on; name != nullptr && *name != nullptr; ++name) {
    try {
      op.compiles_on.emplace_back(field_named(*name).name);
    } catch (const BadInput& error) {
      require(false, fmt::format("compiles_on: {}", error.what()));
    }
  }
  std::vector<std::string> conditions;
  for (const char* const* text = d.where; text != nullptr && *text != nullptr; ++text)
    conditions.emplace_back(*text);
  try {
    op.where = DeclaredConditions(std::move(conditions));
  } catch (const BadInput& error) {
    require(false, error.what());
  }
  return op;
}

void read_serving(const attncheck_attention_declaration& d, OpDeclaration& op) {
  op.q_storages = read_set(d.q_storages, ATTNCHECK_STORAGE_PACKED, "q_storages");
  op.kv_storages = read_set(d.kv_storages, ATTNCHECK_STORAGE_PAGED, "kv_storages");
  op.page_sizes = read_sizes(d.page_sizes, "page_sizes", field_named("page_size").most, op.page_sizes);
  op.plain_dtypes = d.dtypes & kFloatTypes;
  op.q_dtypes = d.dtypes & kFp8Types;
  if (d.out_dtype != 0) op.out_dtype = d.out_dtype;
  if (d.kv_dtypes != 0) op.kv_dtypes = d.kv_dtypes;
  op.scales = d.scales;
  require((op.kv_dtypes & ~(kFp8Types | ATTNCHECK_INT8 | ATTNCHECK_KV_SAME)) == 0,
          "kv_dtypes may hold ATTNCHECK_E4M3, ATTNCHECK_E5M2, ATTNCHECK_INT8 and ATTNCHECK_KV_SAME");
  require_known(d.scales, ATTNCHECK_SCALES_TOKEN, "scales");
  require(!op.has(ATTNCHECK_KEY_INDICES) || in_set(op.kv_storages, Storage::kPaged),
          "key_indices needs paged keys");
  require(!op.has(ATTNCHECK_APPENDS) || op.has(ATTNCHECK_NEW_KEYS),
          "a kernel that appends must take new keys");
  require(!op.has(ATTNCHECK_NEW_KEYS) || op.kv_storages != ATTNCHECK_STORAGE_PACKED,
          "new keys go with a dense or a paged cache");
  const bool only_serves = op.kv_storages == ATTNCHECK_STORAGE_PAGED || op.plain_dtypes == 0 ||
                           (op.kv_dtypes & ATTNCHECK_KV_SAME) == 0;
  require(!only_serves || (!op.backward && !op.meshes.at_least(2)),
          "paged and quantised calls are judged in the forward pass, and not on a mesh");
  for (const Feature* feature : features()) {
    require(d.sharding == ATTNCHECK_SHARDING_NONE || feature->kind != Feature::Kind::kStorage ||
                !feature->is_declared(op),
            fmt::format("{} is not judged with sharding: let the kernel take the mesh", feature->name));
  }
  require(d.sharding == ATTNCHECK_SHARDING_NONE || !in_set(op.causal_aligns, CausalAlign::kPerSequence),
          "per-sequence alignment is not judged with sharding: let the kernel take the mesh");
}

OpDeclaration read_attention(const attncheck_attention_declaration& d) {
  require(d.forward != nullptr, "attention needs a forward function");
  require(d.empty_rows <= ATTNCHECK_EMPTY_ROWS_NEVER && d.empty_lse <= ATTNCHECK_EMPTY_LSE_PLUS_INF &&
              d.lse_base <= ATTNCHECK_LSE_BASE_2 && d.sharding <= ATTNCHECK_SHARDING_STRIPED,
          "empty_rows, empty_lse, lse_base or sharding holds an unknown value");
  uint64_t known = ATTNCHECK_NAN_IN_MASKED_KEYS;
  for (const Feature* feature : features()) known |= feature->bits;
  require_known(d.features, std::bit_floor(known), "features");
  require_known(d.precision, uint64_t{1} << (kDeclarableRoundings.size() - 1), "precision");
  const bool sharded = d.sharding != ATTNCHECK_SHARDING_NONE;
  attncheck_attention_declaration by_results = d;
  by_results.dtypes &= ~kFp8Types;
  if (by_results.dtypes != d.dtypes)
    by_results.dtypes |= d.out_dtype != 0 ? d.out_dtype : uint32_t{ATTNCHECK_BF16};
  OpDeclaration op = read_common(by_results, d.bias_dtypes);
  op.backward = d.backward != nullptr;
  op.features = d.features;
  op.head_dims = read_sizes(d.head_dims, "head_dims", kMaxHeadDim, {{{1, kMaxHeadDim, 1}}});
  op.v_head_dims = read_sizes(d.v_head_dims, "v_head_dims", kMaxHeadDim, {});
  op.q_lengths = read_sizes(d.q_lengths, "q_lengths", INT32_MAX, SizeSet::any());
  op.kv_lengths = read_sizes(d.kv_lengths, "kv_lengths", INT32_MAX, SizeSet::any());
  op.meshes = read_sizes(d.meshes, "meshes", 1024, {{{1, sharded ? 16 : 1, 1}}});
  require(!sharded || (d.exchanges == 0 && d.shard_orders == 0),
          "with sharding, leave exchanges and shard_orders at 0");
  op.exchanges = read_set(
      d.exchanges, ATTNCHECK_EXCHANGE_ALL_GATHER | ATTNCHECK_EXCHANGE_RING | ATTNCHECK_EXCHANGE_ULYSSES,
      "exchanges");
  op.shard_orders =
      read_set(d.shard_orders, ATTNCHECK_ORDER_CONTIGUOUS | ATTNCHECK_ORDER_ZIGZAG | ATTNCHECK_ORDER_STRIPED,
               "shard_orders");
  if (sharded) op.shard_orders = 1U << (d.sharding - ATTNCHECK_SHARDING_CONTIGUOUS);
  op.layouts = read_set(d.layouts, ATTNCHECK_LAYOUT_BHSD | ATTNCHECK_LAYOUT_BSHD, "layouts");
  op.causal_aligns = read_set(d.causal_aligns, ATTNCHECK_ALIGN_PER_SEQUENCE, "causal_aligns");
  op.strided = {d.strided_q, d.strided_k, d.strided_v, d.strided_d_out, d.strided_mask, d.strided_bias,
                0,           0,           0,           d.strided_out};
  require_known_views(op);
  // A padded shard is a copy, and its padding rows differ from the others.
  if (sharded)
    std::ranges::for_each(
        op.strided, [](uint32_t& level) { level = std::min<uint32_t>(level, ATTNCHECK_STRIDED_OUTER); });
  op.empty_rows = d.empty_rows;
  op.empty_lse = d.empty_lse;
  op.lse_base = d.lse_base;
  op.precision = d.precision;
  op.sharding = d.sharding;
  read_serving(d, op);
  for (const Feature* feature : features()) {
    if (feature->kind != Feature::Kind::kGradient || !op.has(feature->bits)) continue;
    require(op.backward && !sharded,
            fmt::format("{} needs a backward pass, and is not judged with sharding", feature->name));
    require(feature->is_declared(op), fmt::format("{} needs {}", feature->name, feature->needs));
  }
  return op;
}

OpDeclaration read_rope(const attncheck_rope_declaration& d) {
  require(d.rope != nullptr, "RoPE needs a rope function");
  OpDeclaration op = read_common(d, d.table_dtypes);
  op.head_dims = read_sizes(d.head_dims, "head_dims", kMaxHeadDim, {{{2, kMaxHeadDim, 2}}});
  op.roundings =
      read_set(d.roundings, ATTNCHECK_ROUNDING_ORDERED | ATTNCHECK_ROUNDING_SINGLE | ATTNCHECK_ROUNDING_ANY,
               "roundings");
  op.pairings = read_set(d.pairings, ATTNCHECK_PAIRING_SPLIT | ATTNCHECK_PAIRING_INTERLEAVED, "pairings");
  op.strided = {0, 0, 0, 0, 0, 0, d.strided_x, d.strided_tables, d.strided_tables, d.strided_out};
  require_known_views(op);
  return op;
}

OpDeclaration read_rope_qk(const attncheck_rope_qk_declaration& d) {
  require(d.forward != nullptr, "RoPE needs a forward function");
  require_known(d.forms, ATTNCHECK_ROPE_PARTIAL, "forms");
  OpDeclaration op = read_common(d, d.table_dtypes);
  op.backward = d.backward != nullptr;
  op.forms = d.forms;
  for (const uint32_t first :
       {ATTNCHECK_ROPE_Q_AND_K, ATTNCHECK_ROPE_COUNTED, ATTNCHECK_ROPE_TABLES, ATTNCHECK_ROPE_OUT_OF_PLACE}) {
    if ((d.forms & 2 * first) == 0) op.forms |= first;
  }
  op.head_dims = read_sizes(d.head_dims, "head_dims", kMaxHeadDim, {{{2, kMaxHeadDim, 2}}});
  op.layouts = read_set(d.layouts, ATTNCHECK_LAYOUT_BSHD, "layouts");
  op.roundings = d.roundings == 0 ? uint32_t{ATTNCHECK_ROUNDING_ANY}
                                  : read_set(d.roundings, ATTNCHECK_ROUNDING_EAGER, "roundings");
  op.pairings = read_set(d.pairings, ATTNCHECK_PAIRING_INTERLEAVED, "pairings");
  const auto if_taken = [&](uint32_t form, uint32_t level) { return (op.forms & form) != 0 ? level : 0; };
  const uint32_t tables = if_taken(ATTNCHECK_ROPE_TABLES, d.strided_tables);
  op.strided = {d.strided_q, if_taken(ATTNCHECK_ROPE_Q_AND_K, d.strided_k),
                0,           op.backward ? d.strided_d_out : 0,
                0,           0,
                0,           tables,
                tables,      if_taken(ATTNCHECK_ROPE_OUT_OF_PLACE, d.strided_out)};
  require_known_views(op);
  return op;
}

OpDeclaration read_merge(const attncheck_merge_declaration& d) {
  require(d.merge != nullptr, "merging needs a merge function");
  require(d.lse_base <= ATTNCHECK_LSE_BASE_2 && d.empty_lse <= ATTNCHECK_EMPTY_LSE_PLUS_INF,
          "lse_base or empty_lse holds an unknown value");
  require((d.features & ~ATTNCHECK_ANY_UNUSED_KEYS) == 0,
          "a merge's one feature is ATTNCHECK_ANY_UNUSED_KEYS");
  require(d.rounding == 0 || d.rounding == ATTNCHECK_ROUNDING_SINGLE || d.rounding == ATTNCHECK_ROUNDING_ANY,
          "a merge's rounding is ATTNCHECK_ROUNDING_SINGLE or ATTNCHECK_ROUNDING_ANY");
  OpDeclaration op = read_common(d, 0);
  op.features = d.features;
  op.head_dims = read_sizes(d.head_dims, "head_dims", kMaxHeadDim, {{{1, kMaxHeadDim, 1}}});
  op.roundings = std::max<uint32_t>(d.rounding, ATTNCHECK_ROUNDING_SINGLE);
  op.lse_base = d.lse_base;
  op.empty_lse = d.empty_lse;
  op.strided = {0, 0, 0, 0, 0, 0, 0, 0, 0, d.strided_out, d.strided_in, d.strided_in};
  require_known_views(op);
  return op;
}

// The library stays loaded until the process ends.
GetKernel open_library(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw Unavailable(fmt::format("the kernel did not load: {}", dlerror()));
  const auto get = reinterpret_cast<GetKernel>(dlsym(handle, "attncheck_get_kernel"));
  if (get == nullptr)
    throw Unavailable(fmt::format("{} is not a plug-in: it does not export attncheck_get_kernel", library));
  if (get(0) == nullptr)
    throw Unavailable(fmt::format("{} has no kernel: attncheck_get_kernel(0) is NULL", library));
  return get;
}

}  // namespace

Plugin read_plugin(const attncheck_kernel* theirs) {
  Plugin plugin;
  const attncheck_kernel& kernel = plugin.kernel = at_own_size(theirs, "attncheck_kernel");
  if (kernel.abi_version != ATTNCHECK_ABI_VERSION) {
    throw Unavailable(fmt::format("the kernel's abi_version is {}, but this attncheck takes {}",
                                  kernel.abi_version, ATTNCHECK_ABI_VERSION));
  }
  require(kernel.attention != nullptr || kernel.rope != nullptr || kernel.rope_qk != nullptr ||
              kernel.merge != nullptr,
          "it offers neither attention nor RoPE nor a merge");
  require(kernel.device <= ATTNCHECK_DEVICE_CUDA, "device holds an unknown value");
  require_known(kernel.flags, ATTNCHECK_ZEROED_OUTPUTS, "flags");
  plugin.attention = at_own_size(kernel.attention, "attncheck_attention_declaration");
  plugin.rope = at_own_size(kernel.rope, "attncheck_rope_declaration");
  plugin.rope_qk = at_own_size(kernel.rope_qk, "attncheck_rope_qk_declaration");
  plugin.merge = at_own_size(kernel.merge, "attncheck_merge_declaration");

  Declaration& declaration = plugin.declaration;
  declaration.name = kernel.name != nullptr ? kernel.name : "";
  declaration.description = kernel.description != nullptr ? kernel.description : "";
  declaration.on_gpu = kernel.device == ATTNCHECK_DEVICE_CUDA;
  declaration.deterministic = (kernel.flags & ATTNCHECK_DETERMINISTIC) != 0;
  declaration.zeroed_outputs = (kernel.flags & ATTNCHECK_ZEROED_OUTPUTS) != 0;
  if (kernel.attention != nullptr) declaration.attention = read_attention(plugin.attention);
  if (kernel.rope != nullptr) declaration.rope = read_rope(plugin.rope);
  if (kernel.rope_qk != nullptr) declaration.rope_qk = read_rope_qk(plugin.rope_qk);
  if (kernel.merge != nullptr) declaration.merge = read_merge(plugin.merge);
  return plugin;
}

Plugin load_plugin(const KernelAddress& address) {
  const GetKernel get = open_library(address.library);
  std::vector<std::string_view> names;
  for (uint32_t index = 0; index < kMostKernels && get(index) != nullptr; ++index) {
    const attncheck_kernel* kernel = get(index);
    names.emplace_back(kernel->name != nullptr ? kernel->name : "");
    if (address.name.empty() || address.name == names.back()) return read_plugin(kernel);
  }
  throw BadInput(fmt::format("{}: {}", address.library, unknown_name("kernel", address.name, names)));
}

std::vector<Declaration> declarations_in(const std::string& library) {
  const GetKernel get = open_library(library);
  std::vector<Declaration> declarations;
  for (uint32_t index = 0; index < kMostKernels && get(index) != nullptr; ++index) {
    declarations.push_back(read_plugin(get(index)).declaration);
  }
  return declarations;
}

}  // namespace attncheck
