// A Python kernel is declared through the plug-in header, like any other.
#include "python/core/declaring.hpp"

#include <list>

namespace attncheck {
namespace {

// Keeps what the header's structs point to.
class Declarer {
 public:
  explicit Declarer(nb::handle generated) : generated_(generated) {}

  void fill(attncheck_attention_declaration& d) {
    fill_common(d);
    d.features = item<uint64_t>(generated_, "features");
    if (item<bool>(generated_, "gqa")) d.features |= ATTNCHECK_GQA;
    if (item<bool>(generated_, "cross")) d.features |= ATTNCHECK_CROSS;
    d.bias_dtypes = number("side_dtypes");
    d.v_head_dims = sizes("v_head_dims");
    d.q_lengths = sizes("q_lengths");
    d.kv_lengths = sizes("kv_lengths");
    d.meshes = sizes("meshes");
    d.layouts = number("layouts");
    d.causal_aligns = number("causal_aligns");
    d.strided_q = strided("q");
    d.strided_k = strided("k");
    d.strided_v = strided("v");
    d.strided_d_out = strided("do");
    d.strided_mask = strided("mask");
    d.strided_bias = strided("bias");
    d.empty_rows = number("empty_rows");
    d.empty_lse = number("empty_lse");
    d.lse_base = number("lse_base");
    d.precision = number("precision");
    d.shard_orders = number("shard_orders");
    d.q_storages = number("q_storages");
    d.kv_storages = number("kv_storages");
    d.page_sizes = sizes("page_sizes");
    d.kv_dtypes = number("kv_dtypes");
    d.scales = number("scales");
    d.out_dtype = number("out_dtype");
  }

  void fill(attncheck_rope_declaration& d) {
    fill_common(d);
    d.table_dtypes = number("side_dtypes");
    d.roundings = number("roundings");
    d.pairings = number("pairings");
    d.strided_x = strided("x");
    d.strided_tables = std::min(strided("cos"), strided("sin"));
  }

  void fill(attncheck_rope_qk_declaration& d) {
    fill_common(d);
    d.forms = number("forms");
    d.table_dtypes = number("side_dtypes");
    d.layouts = number("layouts");
    d.roundings = number("roundings");
    d.pairings = number("pairings");
    d.strided_q = strided("q");
    d.strided_k = strided("k");
    d.strided_tables = std::min(strided("cos"), strided("sin"));
    d.strided_d_out = strided("do");
  }

  void fill(attncheck_merge_declaration& d) {
    fill_common(d);
    d.lse_base = number("lse_base");
    d.empty_lse = number("empty_lse");
    d.features = item<bool>(generated_, "nan_when_empty") ? ATTNCHECK_ANY_UNUSED_KEYS : 0;
    d.rounding = number("roundings");
    d.strided_in = std::min(strided("out_a"), strided("out_b"));
  }

 private:
  template <class Struct>
  void fill_common(Struct& d) {
    d.size = sizeof d;
    d.dtypes = number("dtypes");
    d.head_dims = sizes("head_dims");
    d.strided_out = strided("out");
    d.align = number("align");
    d.compiles_on = names("compiles_on");
    d.configs = names("configs");
    d.where = names("where");
  }

  uint32_t number(const char* key) const { return item<uint32_t>(generated_, key); }

  uint32_t strided(const char* tensor) const {
    return nb::cast<uint32_t>(generated_["strided"].attr("get")(tensor, 0));
  }

  attncheck_sizes sizes(const char* key) {
    std::vector<attncheck_range>& ranges = ranges_.emplace_back();
    for (const auto& [first, last, step] : item<std::vector<std::array<Index, 3>>>(generated_, key))
      ranges.push_back({first, last, step});
    return {ranges.data(), ranges.size()};
  }

  const char* const* names(const char* key) {
    std::vector<const char*>& list = lists_.emplace_back();
    for (const nb::handle name : nb::list(generated_[key])) list.push_back(nb::borrow<nb::str>(name).c_str());
    list.push_back(nullptr);
    return list.data();
  }

  nb::handle generated_;
  std::list<std::vector<attncheck_range>> ranges_;
  std::list<std::vector<const char*>> lists_;
};

}  // namespace

Plugin plugin_of(nb::handle session, const Entries& entries) {
  const nb::object generated = session.attr("declared").attr("generated");
  const auto name = nb::cast<std::string>(session.attr("kernel").attr("name"));
  const auto op = nb::cast<std::string>(session.attr("declared").attr("op"));
  attncheck_kernel kernel{};
  kernel.size = sizeof kernel;
  kernel.abi_version = ATTNCHECK_ABI_VERSION;
  kernel.device = nb::cast<bool>(session.attr("framework").attr("on_gpu")) ? ATTNCHECK_DEVICE_CUDA
                                                                           : ATTNCHECK_DEVICE_HOST;
  kernel.flags = item<bool>(generated, "deterministic") ? ATTNCHECK_DETERMINISTIC : 0;
  kernel.name = name.c_str();
  kernel.user = session.ptr();

  Declarer declarer(generated);
  attncheck_attention_declaration attention{};
  attncheck_rope_declaration rope{};
  attncheck_rope_qk_declaration rope_qk{};
  attncheck_merge_declaration merge{};
  if (op == "rope-qk") {
    declarer.fill(rope_qk);
    rope_qk.forward = entries.rope_qk_forward;
    rope_qk.backward = item<bool>(generated, "backward") ? entries.rope_qk_backward : nullptr;
    kernel.rope_qk = &rope_qk;
  } else if (op == "merge") {
    declarer.fill(merge);
    merge.merge = entries.merge;
    kernel.merge = &merge;
  } else if (op == "rope") {
    declarer.fill(rope);
    rope.rope = entries.rope;
    kernel.rope = &rope;
  } else {
    declarer.fill(attention);
    attention.forward = entries.forward;
    attention.backward = item<bool>(generated, "backward") ? entries.backward : nullptr;
    kernel.attention = &attention;
  }

  Plugin plugin = read_plugin(&kernel);
  plugin.spans_gpus = nb::cast<bool>(session.attr("spans_gpus"));
  Declaration& declaration = plugin.declaration;
  declaration.in_python = declaration.rope.merged_heads = true;
  declaration.attention.lengths_divide = op == "attention" && item<bool>(generated, "lengths_divide");
  if (kernel.attention != nullptr) declaration.attention.scales_q = item<bool>(generated, "scales_q");
  declaration.processes = nb::cast<Index>(session.attr("processes"));
  for (const auto& [library, version] : nb::dict(session.attr("versions")))
    declaration.versions.emplace_back(nb::cast<std::string>(library), nb::cast<std::string>(version));
  return plugin;
}

}  // namespace attncheck
