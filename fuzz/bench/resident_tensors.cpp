#include "fuzz/bench/resident_tensors.hpp"

#include <fmt/format.h>

#include <cmath>
#include <cstring>

#include "fuzz/cases/declaration.hpp"
#include "fuzz/inputs/draws.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/inputs/parts.hpp"
#include "fuzz/run/errors.hpp"
#include "fuzz/run/views.hpp"
#include "reference/fields.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

constexpr Index kAlignment = 256;
constexpr uint16_t kPoison = 0xffff;
constexpr std::array kInputNames{"q", "k", "v", "d_out"};
constexpr std::array kInputStreams{Stream::kQ, Stream::kK, Stream::kV, Stream::kDo};

Case tensor_fields_of(const Case& c) {
  Case own;
  own.dtype = c.dtype;
  own.batch = c.batch;
  own.heads = own.kv_heads = c.heads;
  own.q_len = c.q_len;
  own.kv_len = c.kv_len;
  own.head_dim = c.head_dim;
  own.v_head_dim = c.v_head_dim;
  own.backward = c.backward;
  own.layout = c.layout;
  own.seed = c.seed;
  return own;
}

template <class Allocate>
void reserve(Block& block, size_t& capacity, size_t bytes, const Allocate& allocate) {
  if (bytes <= capacity) return;
  block.reset();
  capacity = 0;
  block = allocate(bytes);
  capacity = bytes;
}

}  // namespace

// The fields that may vary are listed, so that a new one keeps a case out.
bool ResidentTensors::can_hold(const Case& c) {
  Case plain = tensor_fields_of(c);
  plain.scale = c.scale;
  plain.softcap = c.softcap;
  plain.causal = c.causal;
  plain.prefix = c.prefix;
  plain.window_left = c.window_left;
  plain.window_right = c.window_right;
  plain.alibi = c.alibi;
  plain.judged_rows = c.judged_rows;
  plain.config = c.config;
  const bool every_row_sees_a_key = c.q_len == c.kv_len || !c.uses_positions();
  return c.judged_rows && every_row_sees_a_key && canonical(plain) == canonical(c);
}

size_t ResidentTensors::Slot::row_offset(Index head, Index row) const {
  const Index element = head / shape[1] * stride[0] + head % shape[1] * stride[1] + row * stride[2];
  return static_cast<size_t>(element * element_bytes(type));
}

void ResidentTensors::lay_out() {
  const Case& c = case_;
  const Shape q{c.batch, c.heads, c.q_len, c.head_dim};
  const Shape k{c.batch, c.heads, c.kv_len, c.head_dim};
  const Shape v{c.batch, c.heads, c.kv_len, c.v_head_dim};
  const Shape out{c.batch, c.heads, c.q_len, c.v_head_dim};
  const std::array<Shape, kCount> shapes{q, k, v, out, out, {c.batch, c.heads, c.q_len, 1}, q, k, v};
  size_t end = 0;
  size_t largest = 0;
  for (size_t name = 0; name < kCount; ++name) {
    const bool used = c.backward || name < kDo || name == kOut;
    const DType type = name == kLse ? DType::kFp32 : c.dtype;
    const Layout layout = name == kLse ? Layout::kBhsd : c.layout;
    const Index bytes = used ? element_count(shapes[name]) * element_bytes(type) : 0;
    slots_[name] = {shapes[name],
                    geometry_of(shapes[name], element_bytes(type), View::kDense, layout, c.align).stride,
                    type, end, static_cast<size_t>(bytes)};
    end += static_cast<size_t>(round_up(bytes, kAlignment));
    largest = std::max(largest, slots_[name].bytes);
  }
  slopes_offset_ = end;
  const auto on_host = [&](size_t bytes) { return device_.allocate_staging(bytes); };
  reserve(memory_, memory_bytes_, end + static_cast<size_t>(c.heads) * sizeof(float),
          [&](size_t bytes) { return device_.allocate(bytes); });
  reserve(images_, images_bytes_, slots_[kOut].offset, on_host);
  reserve(downloaded_, downloaded_bytes_, largest, on_host);
}

void ResidentTensors::draw_head(Name input, Index head) {
  const Slot& slot = slots_[input];
  const Draw draw = Draw(case_.seed, kInputStreams[input])[head / case_.heads][head % case_.heads];
  std::vector<float> values(static_cast<size_t>(slot.shape[3]));
  for (Index i = 0; i < slot.shape[2]; ++i) {
    const Draw row = draw[i];
    for (Index c = 0; c < slot.shape[3]; ++c) values[c] = row[c].normal();
    encode(slot.type, values, image_of(input) + slot.row_offset(head, i));
  }
}

void ResidentTensors::upload(Name input) {
  device_.upload(memory_.get() + slots_[input].offset, image_of(input), slots_[input].bytes);
  device_.finish();
}

void ResidentTensors::download(Name tensor) {
  device_.download(downloaded_.get(), memory_.get() + slots_[tensor].offset, slots_[tensor].bytes);
  device_.finish();
}

void ResidentTensors::load(const Case& c, int threads) {
  threads_ = threads;
  Case same_but_for_config = case_;
  same_but_for_config.config = c.config;
  if (drawn_ && same_but_for_config == c) return;

  case_ = c;
  if (drawn_ != tensor_fields_of(c)) {
    drawn_.reset();
    confined_.clear();
    called_.clear();
    lay_out();
    for (const Name input : {kQ, kK, kV, kDo}) {
      if (slots_[input].bytes == 0) continue;
      run_tasks(c.batch * c.heads, threads_, [&](Index head, int /*thread*/) { draw_head(input, head); });
      upload(input);
    }
    drawn_ = tensor_fields_of(c);
  }
  confine_gradients({});

  Case one_token = c;
  one_token.batch = one_token.q_len = one_token.kv_len = 1;
  options_ = build_attention(one_token);
  options_.sampled_rows = sample_rows(c);
  const std::span slopes = std::as_bytes(std::span(options_.alibi_slopes));
  if (!slopes.empty()) device_.upload(memory_.get() + slopes_offset_, slopes.data(), slopes.size());
  device_.finish();
}

void ResidentTensors::confine_gradients(const std::vector<Index>& heads) {
  const Slot& slot = slots_[kDo];
  if (slot.bytes == 0 || heads == confined_) return;
  run_tasks(std::ssize(confined_), threads_, [&](Index n, int /*thread*/) { draw_head(kDo, confined_[n]); });
  confined_ = heads;
  const std::vector<Index>& rows = options_.sampled_rows;
  for (const Index head : heads) {
    for (Index i = 0; i < slot.shape[2] && !rows.empty(); ++i) {
      if (std::ranges::binary_search(rows, i)) continue;
      std::fill_n(image_of(kDo) + slot.row_offset(head, i), slot.shape[3] * element_bytes(slot.type),
                  std::byte{});
    }
  }
  upload(kDo);
}

void ResidentTensors::clear_outputs(bool zeros) {
  device_.fill(memory_.get() + slots_[kOut].offset, zeros ? 0 : kPoison,
               slopes_offset_ - slots_[kOut].offset);
}

void ResidentTensors::describe(attncheck_attention& call) const {
  const std::array tensors{&call.q,   &call.k,  &call.v,  &call.d_out, &call.out,
                           &call.lse, &call.dq, &call.dk, &call.dv};
  for (size_t name = 0; name < kCount; ++name) {
    const Slot& slot = slots_[name];
    if (slot.bytes == 0) continue;
    attncheck_tensor& tensor = *tensors[name];
    tensor = {memory_.get() + slot.offset, bit_of(slot.type), name == kLse ? 3 : 4, {}, {}};
    std::copy_n(slot.shape.begin(), tensor.rank, tensor.shape);
    std::copy_n(slot.stride.begin(), tensor.rank, tensor.stride);
  }
  if (!options_.alibi_slopes.empty())
    call.alibi_slopes = {memory_.get() + slopes_offset_, ATTNCHECK_FP32, 1, {case_.heads}, {1}};
  call.q_valid = case_.q_len;
  call.kv_valid = case_.kv_len;
}

Tensor<float> ResidentTensors::head_of(Name tensor, const std::byte* image, Index head) const {
  const Slot& slot = slots_[tensor];
  if (slot.bytes == 0) return {};
  Tensor<float> values({1, 1, slot.shape[2], slot.shape[3]});
  for (Index i = 0; i < values.rows(); ++i) {
    decode(slot.type, image + slot.row_offset(head, i),
           {values.row(0, 0, i), static_cast<size_t>(values.columns())});
  }
  return values;
}

AttentionProblem ResidentTensors::problem_of(Index head) const {
  AttentionProblem problem = options_;
  problem.q = head_of(kQ, image_of(kQ), head);
  problem.k = head_of(kK, image_of(kK), head);
  problem.v = head_of(kV, image_of(kV), head);
  problem.d_out = head_of(kDo, image_of(kDo), head);
  if (!problem.alibi_slopes.empty()) problem.alibi_slopes = {options_.alibi_slopes[head % case_.heads]};
  return problem;
}

void ResidentTensors::require_finite(Name output) const {
  const Slot& slot = slots_[output];
  const Index size = element_bytes(slot.type);
  // A value is finite unless all bits of its exponent are set. They lie in its highest two bytes.
  const uint16_t exponent = slot.type == DType::kFp16 ? 0x7c00 : 0x7f80;
  const auto* const halves = reinterpret_cast<const uint16_t*>(downloaded_.get());
  const auto is_bad = [&](Index n) { return (halves[size == 2 ? n : 2 * n + 1] & exponent) == exponent; };

  const Index parts = case_.batch * case_.heads;
  const Index part_elements = slot.shape[2] * slot.shape[3];
  std::vector<uint16_t> any_bad(static_cast<size_t>(parts));
  run_tasks(parts, threads_, [&](Index part, int /*thread*/) {
    uint16_t found = 0;
    for (Index n = part * part_elements; n < (part + 1) * part_elements; ++n) found |= uint16_t{is_bad(n)};
    any_bad[part] = found;
  });
  Index first = (std::ranges::find(any_bad, 1) - any_bad.begin()) * part_elements;
  if (first == parts * part_elements) return;

  while (!is_bad(first)) ++first;
  float value = 0;
  decode(slot.type, downloaded_.get() + first * size, {&value, 1});
  const auto at = [&](int axis) { return first / std::max<Index>(1, slot.stride[axis]) % slot.shape[axis]; };
  throw CutShort(
      failed(Failure::kNonFinite, output == kOut ? "forward" : "backward",
             fmt::format("{}[{},{},{},{}] = {}, expected a finite value", kOutputNames[output - kOut], at(0),
                         at(1), at(2), at(3), std::isnan(value) ? std::abs(value) : value)));
}

std::vector<Results> ResidentTensors::results_of(const std::vector<Index>& heads) {
  std::vector<Results> results(heads.size());
  for (const Name output : {kOut, kDq, kDk, kDv}) {
    if (slots_[output].bytes == 0) continue;
    download(output);
    require_finite(output);
    run_tasks(std::ssize(heads), threads_, [&](Index n, int /*thread*/) {
      *each_output(results[n])[output - kOut] = head_of(output, downloaded_.get(), heads[n]);
    });
  }
  return results;
}

const char* ResidentTensors::repair_inputs() {
  const char* changed = nullptr;
  for (const Name input : {kQ, kK, kV, kDo}) {
    if (slots_[input].bytes == 0) continue;
    download(input);
    if (std::memcmp(downloaded_.get(), image_of(input), slots_[input].bytes) == 0) continue;
    changed = kInputNames[input];
    upload(input);
  }
  return changed;
}

}  // namespace attncheck
