#include "fuzz/case/given_call.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

std::span<const Operand> call_operands() { return attention_operation().operands(); }

template <class T>
T load(const std::byte* place) {
  T value;
  std::memcpy(&value, place, sizeof value);
  return value;
}

// Calls read(first element, its stride, its place in the result, count) for runs that make up the result.
template <class Read>
void for_each_run(const GivenTensor& tensor, const Dims& dims, const Shape& shape, const Picks& picks,
                  const Read& read) {
  const Index bytes = element_bytes(tensor.type);
  Shape stride{};
  std::array<const Index*, 4> picked{};
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    stride[axis] = tensor.shape[axis] == 1 ? 0 : tensor.stride[axis];
    if (const auto found = picks.find(dims[axis]); found != picks.end()) picked[axis] = found->second.data();
  }
  const auto offset = [&](size_t axis, Index n) {
    return (picked[axis] != nullptr ? picked[axis][n] : n) * stride[axis] * bytes;
  };
  const Index run = picked[3] != nullptr ? 1 : shape[3];
  Index done = 0;
  for_each_row(shape, [&](Index b, Index h, Index i) {
    const std::byte* const row = tensor.data + offset(0, b) + offset(1, h) + offset(2, i);
    for (Index c = 0; c < shape[3]; c += run, done += run) read(row + offset(3, c), stride[3], done, run);
  });
}

template <class T>
Tensor<T> gather_whole_numbers(const GivenTensor& tensor, const Dims& dims, const Shape& shape,
                               const Picks& picks) {
  Tensor<T> values(shape);
  T* const to = values.values().data();
  for_each_run(tensor, dims, shape, picks,
               [&](const std::byte* from, Index stride, Index first, Index count) {
                 for (Index n = 0; n < count; ++n) {
                   to[first + n] =
                       static_cast<T>(tensor.type == DType::kBool    ? from[n * stride] != std::byte{}
                                      : tensor.type == DType::kInt32 ? load<int32_t>(from + 4 * n * stride)
                                                                     : load<int64_t>(from + 8 * n * stride));
                 }
               });
  return values;
}

const Field* list_field_of(const Operand& operand) {
  const auto found = std::ranges::find(case_fields(), operand.name, &Field::name);
  return found != case_fields().end() && found->list ? &*found : nullptr;
}

// A quantised tensor comes as its real values, which need float32.
bool holds_codes(const Operand& operand, const Case& c) {
  const std::string_view name = operand.name;
  return name == "q" ? c.q_dtype.has_value() : (name == "k" || name == "v") && c.kv_dtype;
}

void require_type(const Operand& operand, const GivenTensor& tensor, const Case& c) {
  const DType wanted = operand.type_in(c);
  const bool is_index = tensor.type == DType::kInt32 || tensor.type == DType::kInt64;
  const Format& given = format_of(tensor.type);
  const bool is_like_q = operand.follows_layout && operand.own_shape == nullptr && !holds_codes(operand, c);
  const bool fits = is_like_q || wanted == DType::kBool ? tensor.type == wanted
                    : wanted == DType::kInt32           ? is_index
                                                        : given.is_real() && !given.is_quantised();
  if (fits) return;
  throw BadInput(fmt::format("{} is {}, but {}{}", operand.name, given.name, is_like_q ? "q is " : "must be ",
                             format_of(wanted).name));
}

void require_given_shape(const Operand& operand, const GivenTensor& tensor, const Case& c) {
  const Shape wanted = operand.output ? operand.shape_in(c) : operand.whole_shape(c);
  const bool broadcasts = (operand.own_axes != nullptr || operand.own_shape != nullptr) && !operand.output;
  if (std::ranges::equal(tensor.shape, wanted,
                         [&](Index size, Index whole) { return size == whole || (broadcasts && size == 1); }))
    return;
  throw BadInput(fmt::format("{}{} has the shape [{}], {} [{}]",
                             operand.follows_layout ? "as [B, H, S, D], " : "", operand.name,
                             fmt::join(shown(operand.dims, tensor.shape), ", "),
                             broadcasts ? "which does not broadcast to" : "but must have",
                             fmt::join(shown(operand.dims, wanted), ", ")));
}

Tensor<float> row_of(const GivenTensor& tensor, Index b, Index h, Index i) {
  const GivenTensor row{tensor.data + (b * tensor.stride[0] + h * tensor.stride[1] + i * tensor.stride[2]) *
                                          element_bytes(tensor.type),
                        tensor.type,
                        {1, 1, 1, tensor.shape[3]},
                        tensor.stride};
  return gather(row, kForEachPair, row.shape, {});
}

// Going by the first and the last row, where causal and padding masks show.
Bias nearest_bias(const GivenTensor& bias) {
  constexpr float kMasking = -1e4F;
  const Shape& shape = bias.shape;
  const float least = std::min(std::ranges::min(row_of(bias, 0, 0, 0).values()),
                               std::ranges::min(row_of(bias, shape[0] - 1, 0, shape[2] - 1).values()));
  return least == -kInfinity ? Bias::kMinusInf : least <= kMasking ? Bias::kLowest : Bias::kNormal;
}

Segments nearest_segments(const GivenCall& call) {
  const auto ids = [&](const char* name) {
    const auto found = call.tensors.find(name);
    if (found == call.tensors.end()) throw BadInput("q_segments and kv_segments go together");
    return gather_whole_numbers<int32_t>(found->second, kLikeQ, found->second.shape, {});
  };
  return ids("q_segments") == ids("kv_segments") ? Segments::kPacked : Segments::kCross;
}

// Turns on the feature that the tensor belongs to.
void use_feature(const Feature& feature, const Operand& operand, GivenCall& call) {
  Case& c = call.subject;
  const GivenTensor& tensor = call.tensors.at(operand.name);
  const Field& field = feature.fields.front();
  if (operand.own_shape != nullptr) {
    const Scales own = tensor.shape[0] * tensor.shape[2] > 1 ? Scales::kToken
                       : tensor.shape[1] > 1                 ? Scales::kHead
                                                             : Scales::kTensor;
    c.scales = std::max(c.scales, own);
    c.scales_q = call.tensors.contains("q_scale");
  } else if (const Field* listed = list_field_of(operand)) {
    require_given_shape(operand, tensor, c);
    require_type(operand, tensor, c);
    const Tensor<Index> lengths = gather_whole_numbers<Index>(tensor, operand.dims, tensor.shape, {});
    for (const Index length : lengths.values())
      (c.*listed->list->entries).push_back(std::clamp<Index>(length, 0, c.*listed->list->most));
    listed->list->name_recipe(c);
  } else if (feature.kind == Feature::Kind::kStorage) {
    throw BadInput(
        fmt::format("it has {}, but a call is saved densely: see assert_attention's `save`", operand.name));
  } else if (field.kind == Field::Kind::kFlag) {
    field.assign(c, true);
  } else {
    field.assign(c, std::string(field.choices[1]));
  }
  if (operand.own_axes != nullptr && !operand.output)
    c.*operand.own_axes = static_cast<Axes>((tensor.shape[0] > 1 ? 1 : 0) + (tensor.shape[1] > 1 ? 2 : 0));
}

void take_sizes(GivenCall& call, bool names_type) {
  for (const char* name : {"q", "k", "v"}) {
    if (!call.tensors.contains(name)) throw BadInput(fmt::format("it lacks the tensor {}", name));
  }
  const GivenTensor &q = call.tensors.at("q"), &k = call.tensors.at("k");
  if (!format_of(q.type).is_real() || format_of(q.type).is_quantised())
    throw BadInput(fmt::format("q is {}, but must be bf16, fp16 or fp32", format_of(q.type).name));
  Case& c = call.subject;
  c.dtype = c.bias_dtype = c.table_dtype = names_type ? c.dtype : q.type;
  std::tie(c.batch, c.heads, c.q_len, c.head_dim) = std::tuple_cat(q.shape);
  c.kv_heads = k.shape[1];
  c.kv_len = k.shape[2];
  c.v_head_dim = call.tensors.at("v").shape[3];
  if (c.heads % c.kv_heads != 0)
    throw BadInput(fmt::format("q has {} heads, which is no multiple of k's {}", c.heads, c.kv_heads));
}

void take_tensors(GivenCall& call) {
  Case& c = call.subject;
  const auto has = [&](const char* name) { return call.tensors.contains(name); };
  c.backward = has("do");
  c.return_lse = c.return_lse || has("lse") || has("dlse");
  for (const Feature* feature : features()) {
    for (const Operand& operand : feature->operands) {
      if (has(operand.name)) use_feature(*feature, operand, call);
    }
  }
  if (has("bias")) c.bias_dtype = call.tensors.at(has("dbias") ? "dbias" : "bias").type;
  for (const Operand& operand : call_operands()) {
    if (!has(operand.name)) continue;
    if (operand.pass == Pass::kBackward && !c.backward)
      throw BadInput(fmt::format("it has {}, but lacks the tensor do", operand.name));
    require_type(operand, call.tensors.at(operand.name), c);
    require_given_shape(operand, call.tensors.at(operand.name), c);
  }
  if (has("mask")) c.mask = Mask::kRandom;
  if (has("bias")) c.bias = nearest_bias(call.tensors.at("bias"));
  if (c.segments != Segments::kNone) c.segments = nearest_segments(call);
}

GivenTensor dense_tensor(const void* data, DType type, const Shape& shape) {
  return {static_cast<const std::byte*>(data),
          format_of(type).is_real() ? DType::kFp32 : type,
          shape,
          {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1}};
}

}  // namespace

std::vector<std::string_view> call_option_names() {
  std::vector<std::string_view> names{"layout",     "causal_align", "mesh",      "exchange",   "shard_order",
                                      "return_lse", "dtype",        "q_dtype",   "kv_dtype",   "scales",
                                      "q_storage",  "kv_storage",   "page_size", "page_table", "new_keys",
                                      "v_in_k",     "unused_keys"};
  for (const Feature* feature : features())
    std::ranges::transform(feature->options, std::back_inserter(names), &Option::name);
  return names;
}

GivenTensor with_four_axes(const Operand& operand, const RawTensor& raw, Layout layout) {
  const size_t axes = shown(operand.dims, {}).size();
  const bool broadcasts = operand.own_axes != nullptr;
  if (raw.shape.size() > axes || (raw.shape.size() < axes && !broadcasts)) {
    throw BadInput(fmt::format("{} has the shape [{}], but must have {} {}", operand.name,
                               fmt::join(raw.shape, ", "), axes, axes == 1 ? "axis" : "axes"));
  }
  if (std::ranges::count(raw.shape, 0) > 0)
    throw BadInput(fmt::format("{} has no elements, so there is nothing to judge", operand.name));
  GivenTensor tensor{raw.data, raw.type, {1, 1, 1, 1}, {}};
  for (size_t axis = 4, left = raw.shape.size(); left > 0;) {
    if (operand.dims[--axis] == Dim::kNone) continue;
    tensor.shape[axis] = raw.shape[--left];
    tensor.stride[axis] = raw.stride[left];
  }
  if (operand.follows_layout && layout == Layout::kBshd) {
    std::swap(tensor.shape[1], tensor.shape[2]);
    std::swap(tensor.stride[1], tensor.stride[2]);
  }
  return tensor;
}

GivenCall given_call(const CallOptions& options, const std::map<std::string, RawTensor>& tensors) {
  GivenCall call;
  Case& c = call.subject;
  const std::vector<std::string_view> known = call_option_names();
  for (const auto& [name, value] : options) {
    if (std::ranges::count(known, name) == 0) throw BadInput(unknown_name("option", name, known));
    const Field& field = field_named(name);
    field.assign(c, field.checked(value));
  }
  std::vector<std::string_view> names;
  std::ranges::transform(call_operands(), std::back_inserter(names), &Operand::name);
  for (const auto& [name, raw] : tensors) {
    const auto operand = std::ranges::find(call_operands(), name, &Operand::name);
    if (operand == call_operands().end()) throw BadInput(unknown_name("tensor", name, names));
    call.tensors.emplace(name, with_four_axes(*operand, raw, c.layout));
  }
  take_sizes(call, options.contains("dtype"));
  take_tensors(call);
  if (c.scale && static_cast<float>(*c.scale) == static_cast<float>(c.default_scale())) c.scale.reset();
  if (const char* reason = attention_operation().contradiction(c)) throw BadInput(reason);
  c = canonical(c);
  for (const Operand& operand : call_operands()) {
    const bool is_used = element_count(operand.shape_in(c)) > 0,
               is_given = call.tensors.contains(operand.name);
    if (is_given && !is_used) throw BadInput(fmt::format("{} has no use in this call", operand.name));
    if (is_used && !is_given && !operand.output)
      throw BadInput(fmt::format("it lacks the tensor {}", operand.name));
  }
  return call;
}

GivenCall given_call(const Case& subject, const AttentionProblem& problem,
                     const PerOutput<Tensor<float>>& results) {
  GivenCall call{subject};
  for (const Operand& operand : call_operands()) {
    OperandValues values = operand.get(&problem);
    if (operand.output) {
      const Tensor<float>& result = *each_output(results)[*operand.output];
      values = {result.shape(), DType::kFp32, result.values().data()};
    }
    if (!values.empty())
      call.tensors.emplace(operand.name, dense_tensor(values.data, values.type, values.shape));
  }
  return call;
}

Index Case::*size_field(Dim dim) {
  static const std::map<Dim, Index Case::*> fields{{Dim::kBatch, &Case::batch},
                                                   {Dim::kHeads, &Case::heads},
                                                   {Dim::kKvHeads, &Case::kv_heads},
                                                   {Dim::kQueries, &Case::q_len},
                                                   {Dim::kKeys, &Case::kv_len},
                                                   {Dim::kChannels, &Case::head_dim},
                                                   {Dim::kValueChannels, &Case::v_head_dim}};
  return fields.at(dim);
}

Case picked_case(Case c, const Picks& picks) {
  for (const Field& field : case_fields()) {
    if (!field.list || !field.is_listed(c)) continue;
    std::vector<Index>& lengths = c.*field.list->entries;
    for (const auto& [dim, kept] : picks) {
      const std::vector<Index> before = lengths;
      if (dim == Dim::kBatch) {
        lengths.clear();
        for (const Index b : kept) lengths.push_back(before[b]);
      } else if (size_field(dim) == field.list->most) {
        for (Index& length : lengths) length = std::ranges::lower_bound(kept, length) - kept.begin();
      }
    }
  }
  for (const auto& [dim, kept] : picks) c.*size_field(dim) = std::ssize(kept);
  return c;
}

Tensor<float> gather(const GivenTensor& tensor, const Dims& dims, const Shape& shape, const Picks& picks) {
  Tensor<float> values(shape);
  for_each_run(
      tensor, dims, shape, picks, [&](const std::byte* from, Index stride, Index first, Index count) {
        decode(tensor.type, from,
               values.values().subspan(static_cast<size_t>(first), static_cast<size_t>(count)), stride);
      });
  return values;
}

AttentionProblem options_of_case(const Case& c) {
  // The features also draw their tensors, which cost nothing at these sizes.
  Case tiny = c;
  tiny.batch = tiny.heads = tiny.kv_heads = tiny.q_len = tiny.kv_len = 1;
  AttentionProblem p = problem_with_features(tiny);
  p.q_offset = p.per_sequence ? 0 : c.q_offset();
  for (const Operand& operand : call_operands()) {
    if (operand.output) continue;
    std::vector<int32_t> lengths;
    if (const Field* field = list_field_of(operand); field != nullptr && !field->is_default(c)) {
      const std::vector<Index> entries =
          field->is_listed(c) ? c.*field->list->entries : field->list->drawn(c);
      lengths.assign(entries.begin(), entries.end());
    }
    operand.set(&p, {lengths.empty() ? Shape{} : operand.whole_shape(c), DType::kInt32, lengths.data()});
  }
  return p;
}

AttentionProblem problem_of(const GivenCall& call, const Case& c, const Picks& picks) {
  AttentionProblem p = options_of_case(c);
  for (const Operand& operand : call_operands()) {
    const Shape shape = operand.shape_in(c);
    if (operand.output || element_count(shape) == 0 || list_field_of(operand) != nullptr) continue;
    GivenTensor tensor = call.tensors.at(operand.name);
    if (const View view = operand.view_in(c); is_broadcast(view))
      tensor.stride[static_cast<size_t>(view) - static_cast<size_t>(View::kBroadcastBatch)] = 0;
    const DType type = operand.type_in(c);
    const auto set = [&](const auto& values) { operand.set(&p, {shape, type, values.values().data()}); };
    if (type == DType::kBool) {
      set(gather_whole_numbers<uint8_t>(tensor, operand.dims, shape, picks));
    } else if (type == DType::kInt32) {
      set(gather_whole_numbers<int32_t>(tensor, operand.dims, shape, picks));
    } else {
      set(gather(tensor, operand.dims, shape, picks));
    }
  }
  // To the reference, lists of keys are a mask.
  if (c.key_indices) {
    p.mask = gather_whole_numbers<uint8_t>(call.tensors.at("mask"), kForEachPair, pair_shape(c, Axes::kBatch),
                                           picks);
  }
  return p;
}

}  // namespace attncheck
