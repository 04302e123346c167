#include "tools/export/export.hpp"

#include <fmt/format.h>

#include <cstring>

#include "fuzz/case/call_file.hpp"
#include "fuzz/case/feature.hpp"
#include "fuzz/case/json_text.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/inputs/elementwise.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/judge/judge.hpp"
#include "fuzz/storage/stored.hpp"
#include "reference/rope.hpp"

namespace attncheck {
namespace {

using Sizes = std::vector<Index>;

// An 8-byte length, a JSON header, and the tensors' bytes one after another.
class Safetensors {
 public:
  template <class T>
  void add(const std::string& name, const char* dtype, const Sizes& dims, std::span<const T> values) {
    if (!values.empty())
      std::memcpy(reserve(name, dtype, dims, values.size_bytes()), values.data(), values.size_bytes());
  }

  void add(const std::string& name, const Sizes& dims, const OperandValues& values) {
    if (values.empty()) return;
    const Format& format = format_of(values.type);
    const auto count = static_cast<size_t>(element_count(values.shape));
    const size_t bytes = count * static_cast<size_t>(format.bytes);
    char* const place = reserve(name, format.safetensors_name, dims, bytes);
    if (format.is_real()) {
      encode(values.type, {static_cast<const float*>(values.data), count}, place);
    } else {
      std::memcpy(place, values.data, bytes);
    }
  }

  void add(const std::string& name, DType type, const Sizes& dims, const Tensor<float>& tensor) {
    add(name, dims, {tensor.shape(), type, tensor.values().data()});
  }

  void note(const std::string& key, const std::string& text) { metadata_[key] = text; }

  void write(std::ostream& file) const {
    Json header{{"__metadata__", metadata_}};
    size_t offset = 0;
    for (const Entry& entry : entries_) {
      header[entry.name] = {{"dtype", entry.dtype},
                            {"shape", entry.dims},
                            {"data_offsets", {offset, offset + entry.bytes.size()}}};
      offset += entry.bytes.size();
    }
    std::string text = json_text(header);
    text.resize(static_cast<size_t>(round_up(std::ssize(text), 8)), ' ');
    const auto length = std::bit_cast<std::array<char, 8>>(static_cast<uint64_t>(text.size()));
    file.write(length.data(), length.size()) << text;
    for (const Entry& entry : entries_) file.write(entry.bytes.data(), std::ssize(entry.bytes));
  }

 private:
  struct Entry {
    std::string name, dtype;
    Sizes dims;
    std::vector<char> bytes;
    size_t element_size;
  };

  // Wider types come first, which keeps every tensor aligned.
  char* reserve(const std::string& name, const char* dtype, const Sizes& dims, size_t bytes) {
    size_t element_size = bytes;
    for (const Index size : dims) element_size /= static_cast<size_t>(size);
    const auto place =
        std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.element_size < element_size; });
    return entries_.insert(place, {name, dtype, dims, std::vector<char>(bytes), element_size})->bytes.data();
  }

  Json metadata_ = Json::object();
  std::vector<Entry> entries_;
};

void add_expected(Safetensors& file, const std::string& name, const Expected& expected, const Sizes& dims) {
  file.add(name, "F64", dims, expected.exact.values());
  file.add(name + "_bound", "F64", dims, expected.bound.values());
}

void add_stored(Safetensors& file, const StoredAttention& stored) {
  for (const StoredTensor& tensor : stored.tensors()) {
    if (!tensor.is_output && tensor.name != std::string_view("kv"))
      file.add(std::string("stored_") + tensor.name, shown(tensor.dims, tensor.values.shape), tensor.values);
  }
  file.note("max_q_len", std::to_string(stored.max_q_len()));
  file.note("max_kv_len", std::to_string(stored.max_kv_len()));
  if (stored.pool().is_sparse())
    file.add("stored_pages", "I64", {std::ssize(stored.pool().ids)}, std::span(stored.pool().ids));
}

void add_attention(Safetensors& file, const Case& c, const std::optional<SavedCall>& call, int threads) {
  const AttentionProblem p = call ? build_saved_call(c, *call) : build_attention(c);
  if (call) file.note("attncheck", "call");
  for (const Feature* feature : features()) {
    for (const Option& option : feature->options) {
      // The case has the others exactly.
      if (std::holds_alternative<double>(option.get(p))) file.note(option.name, to_text(option.get(p)));
    }
  }
  for (const Operand& operand : attention_operation().operands()) {
    OperandValues values = operand.get(&p);
    // A code times its scale needs float32.
    if (c.kv_dtype && format_of(values.type).is_real()) values.type = DType::kFp32;
    if (!operand.output) file.add(operand.name, shown(operand.dims, values.shape), values);
  }
  if (!c.is_dense() || c.kv_dtype || c.new_keys || c.shared_rows) add_stored(file, StoredAttention(c, p));
  file.add("rows", "I64", {std::ssize(p.sampled_rows)}, std::span(p.sampled_rows));

  const PerOutput<Expected> expected = expect_attention(p, {}, threads);
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    const Expected& tensors = *each_output(expected)[output];
    add_expected(file, kOutputNames[output], tensors, shown(kOutputs[output].dims, tensors.exact.shape()));
  }
}

// From [B, H, T, D] to [B, T, H * D], as RoPE kernels take x.
template <class T>
Tensor<T> tokens_first(const Tensor<T>& by_head) {
  Tensor<T> by_token({by_head.batch(), by_head.rows(), by_head.heads(), by_head.columns()});
  for_each_row(by_head.shape(), [&](Index b, Index h, Index t) {
    std::copy_n(by_head.row(b, h, t), by_head.columns(), by_token.row(b, t, h));
  });
  return by_token;
}

void add_rope(Safetensors& file, const Case& c) {
  const RopeProblem p = build_rope(c);
  const Sizes dims{c.batch, c.q_len, c.heads * c.head_dim};
  file.add("x", c.dtype, dims, tokens_first(p.x));
  file.add("cos", c.table_dtype, shown(kLikeQ, p.cos.shape()), p.cos);
  file.add("sin", c.table_dtype, shown(kLikeQ, p.sin.shape()), p.sin);
  if (c.rounding == Rounding::kAny) {
    const Expected expected = expect_rope(p);
    return add_expected(file, "out", {tokens_first(expected.exact), tokens_first(expected.bound)}, dims);
  }
  constexpr std::array kNames{"out", "out_unfused", "out_cos_fused"};
  for (const Fusion fusion : allowed_fusions(p)) {
    file.add(kNames[static_cast<size_t>(fusion)], c.dtype, dims, tokens_first(rotate(p, fusion)));
  }
}

// In the axes of the C header.
void add_operands(Safetensors& file, Op op, AnyProblem problem, const PerOutput<Expected>& expected) {
  for (const Operand& operand : operation_of(op).operands()) {
    const OperandValues values = operand.get(problem);
    const Sizes dims = shown(operand.dims, values.shape);
    operand.output ? add_expected(file, operand.name, *each_output(expected)[*operand.output], dims)
                   : file.add(operand.name, dims, values);
  }
}

void add_rope_qk(Safetensors& file, const Case& c) {
  const RopeQkProblem p = build_rope_qk(c);
  add_operands(file, c.op, &p, expect_rope_qk(p, turns_of(p)));
  for (const auto& [output, input] : kRotated) {
    if (!p.is_bit_for_bit() || is_gradient(output) || (p.*input).empty()) continue;
    const RopeProblem part = rotated_part(p, p.*input);
    file.add(std::string(kOutputNames[output]) + "_rounded", c.dtype, shown(kLikeQ, part.x.shape()),
             rotate(part, allowed_fusions(part).front()));
  }
}

void add_merge(Safetensors& file, const Case& c) {
  const MergeProblem p = build_merge(c);
  add_operands(file, c.op, &p, expect_merge(p));
}

}  // namespace

void export_case(const CaseFile& source, std::ostream& file, int threads) {
  const Case& c = source.subject;
  Safetensors tensors;
  tensors.note("case", json_text(to_json(CaseFile{c})));
  switch (c.op) {
    case Op::kAttention: add_attention(tensors, c, source.call, threads); break;
    case Op::kRope: add_rope(tensors, c); break;
    case Op::kRopeQk: add_rope_qk(tensors, c); break;
    case Op::kMerge: add_merge(tensors, c); break;
  }
  tensors.write(file);
}

}  // namespace attncheck
