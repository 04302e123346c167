#include "fuzz/storage/stored.hpp"

#include <numeric>

#include "fuzz/case/draws.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

constexpr Stream kUnusedStream{36};
// The second is FlashMLA's choice.
constexpr std::array<int32_t, 2> kWildEntries{-1, 2147480000};

const Operand& operand_named(std::string_view name) {
  return *std::ranges::find(attention_operation().operands(), name, &Operand::name);
}

template <class T>
const T* row_of(const OperandValues& values, Index b, Index h, Index i) {
  const Shape& shape = values.shape;
  return static_cast<const T*>(values.data) + ((b * shape[1] + h) * shape[2] + i) * shape[3];
}

template <class T>
Tensor<T> first_rows(const OperandValues& values) {
  Tensor<T> rows({values.shape[0], values.shape[1], 1, values.shape[3]});
  for_each_row(rows.shape(), [&](Index b, Index h, Index i) {
    std::copy_n(row_of<T>(values, b, h, i), rows.columns(), rows.row(b, h, i));
  });
  return rows;
}

// Each sequence's tokens from `first` up to `end` go to their slots, and fill(row, slot) sets the other rows.
template <class Fill>
Tensor<float> scattered(const OperandValues& values, const Slots& slots,
                        const std::function<KeyRange(Index b)>& held, const Fill& fill) {
  std::vector<std::pair<Index, Index>> sources(static_cast<size_t>(slots.count()), {-1, 0});
  for (Index b = 0; b < std::ssize(slots.of); ++b) {
    for (auto [n, end] = held(b); n < end; ++n) sources[slots.of[b][n]] = {b, n};
  }
  Tensor<float> stored({slots.outer, values.shape[1], slots.inner, values.shape[3]}, Unset{});
  parallel_rows(stored.shape(), [&](Index outer, Index h, Index inner) {
    const std::span row(stored.row(outer, h, inner), static_cast<size_t>(stored.columns()));
    const Index slot = outer * slots.inner + inner;
    const auto [b, n] = sources[slot];
    if (b < 0) return fill(row, slot * stored.heads() + h);
    std::copy_n(row_of<float>(values, b, h, n), row.size(), row.begin());
  });
  return stored;
}

// What a slot holds that has no token.
auto filler(const Case& c, MaskedKeys kind, DType type, bool is_scale) {
  const float large = is_scale ? 1 : large_code(c, 1);
  return [=, draws = Draw(c.seed, kUnusedStream)](std::span<float> row, Index number) {
    if (kind == MaskedKeys::kNan || is_scale) {
      std::ranges::fill(row, kind == MaskedKeys::kNan ? std::numeric_limits<float>::quiet_NaN() : 0x1p-6F);
    } else {
      draw_row(row, draws[number], [](const Draw& draw) { return draw.normal(); });
      if (kind == MaskedKeys::kLarge) {
        for (float& value : row) value = std::copysign(large, value);
      }
    }
    round_in_place(type, row);
  };
}

// Towards zero by less than half a step of the cache's type, and in the type of the new keys.
void move_between_codes(std::span<float> row, float scale, DType code_type, DType type) {
  for (float& value : row) {
    const float code = value / scale;
    const auto half_step = static_cast<float>(rounding_error(code_type, std::abs(code) * 0.999));
    const float moved = round_to(type, (code - std::copysign(0.7F * half_step, code)) * scale);
    if (code != 0 && std::abs(moved / scale - code) < 0.9F * half_step) value = moved;
  }
}

}  // namespace

StoredAttention::StoredAttention(const Case& c, const AttentionProblem& problem, StorageVariation variation)
    : c_(c), problem_(problem), variation_(std::move(variation)) {
  for (const Operand& operand : attention_operation().operands()) {
    const OperandValues values = operand.get(&problem);
    if (values.empty() || (operand.output == kLseIndex && !c.return_lse && !problem.has_gradients()))
      continue;
    tensors_.push_back({operand.name, values, operand.dims, operand.view_in(c),
                        operand.follows_layout ? c.layout : Layout::kBhsd, operand.output.has_value()});
  }
  std::vector<Index> queries, keys;
  for (Index b = 0; b < problem.q.batch(); ++b) {
    queries.push_back(problem.q_len(b));
    keys.push_back(std::min(problem.kv_len(b), problem.k.rows()));
  }
  sequences_ = sequences_of(c, queries, keys);

  if (c.shared_rows) share_rows();
  if (c.new_keys) add_new_keys();
  if (c.kv_dtype) store_codes();
  if (c.q_storage == Storage::kPacked) store_queries();
  if (c.kv_storage != Storage::kDense || c.new_keys) store_keys();
  if (c.key_indices) add_key_indices();
  join_k_and_v();
}

Index StoredAttention::longest(Index Sequence::*length, Index padded) const {
  if (c_.is_dense()) return padded;
  return (is_static() ? padded : std::ranges::max(lengths(length))) + c_.max_slack;
}

std::vector<Index> StoredAttention::lengths(Index Sequence::*length) const {
  std::vector<Index> each(sequences_.size());
  std::ranges::transform(sequences_, each.begin(), length);
  return each;
}

StoredTensor* StoredAttention::find(std::string_view name) {
  const auto found = std::ranges::find(tensors_, name, &StoredTensor::name);
  return found != tensors_.end() ? &*found : nullptr;
}

Tensor<float>& StoredAttention::replace(StoredTensor& tensor, Tensor<float> values) {
  Tensor<float>& kept = own_values_.emplace_back(std::move(values));
  tensor.values = {kept.shape(), tensor.values.type, kept.values().data()};
  return kept;
}

void StoredAttention::add_indices(const char* name, std::vector<int32_t> indices,
                                  std::optional<Index> columns) {
  const Index count = std::ssize(indices);
  const Shape shape{1, 1, columns ? count / *columns : 1, columns.value_or(count)};
  tensors_.push_back({name,
                      {shape, DType::kInt32, own_indices_.emplace_back(std::move(indices)).data()},
                      operand_named(name).dims});
}

// Masks and biases keep their batch axis, and only some scales have one.
bool StoredAttention::is_by_token(const StoredTensor& tensor, Dim tokens) const {
  const bool is_scale = std::string_view(tensor.name).ends_with("_scale");
  return tensor.dims[0] == Dim::kBatch && tensor.dims[2] == tokens && tensor.dims[3] != Dim::kKeys &&
         (!is_scale || c_.scales == Scales::kToken);
}

void StoredAttention::share_rows() {
  if (StoredTensor* const bias = find("bias")) replace(*bias, first_rows<float>(bias->values));
  if (StoredTensor* const mask = find("mask")) {
    own_mask_ = first_rows<uint8_t>(mask->values);
    mask->values = {own_mask_.shape(), DType::kBool, own_mask_.values().data()};
  }
}

void StoredAttention::add_new_keys() {
  for (const auto& [name, keys] : {std::pair{"k_new", &problem_.k}, std::pair{"v_new", &problem_.v}}) {
    Tensor<float> tokens({keys->batch(), keys->heads(), problem_.q.rows(), keys->columns()});
    const Tensor<float>& scales = keys == &problem_.k ? problem_.k_scale : problem_.v_scale;
    for_each_row(tokens.shape(), [&, all = keys](Index b, Index h, Index i) {
      const Index n = sequences_[b].cached + i;
      if (n < sequences_[b].keys) std::copy_n(all->row(b, h, n), tokens.columns(), tokens.row(b, h, i));
      if (!variation_.new_keys_between_codes || !c_.kv_dtype || c_.new_values != NewValues::kCodes) return;
      move_between_codes({tokens.row(b, h, i), static_cast<size_t>(tokens.columns())},
                         scales.empty() ? 1 : scales(b, h, 0, 0), *c_.kv_dtype, problem_.dtype);
    });
    tensors_.push_back({name, {{}, problem_.dtype}, operand_named(name).dims, View::kDense, c_.layout});
    replace(tensors_.back(), std::move(tokens));
  }
}

void StoredAttention::store_codes() {
  using Problem = AttentionProblem;
  for (const auto& [name, values, scales, type] :
       {std::tuple{"q", &Problem::q, &Problem::q_scale, c_.q_dtype},
        std::tuple{"k", &Problem::k, &Problem::k_scale, c_.kv_dtype},
        std::tuple{"v", &Problem::v, &Problem::v_scale, c_.kv_dtype}}) {
    if (!type) continue;
    StoredTensor& tensor = *find(name);
    tensor.values.type = *type;
    const Tensor<float>& scale = problem_.*scales;
    if (scale.empty()) continue;
    const Tensor<float>& real = problem_.*values;
    Tensor<float>& codes = replace(tensor, {real.shape(), Unset{}});
    parallel_rows(codes.shape(), [&](Index b, Index h, Index i) {
      const float divisor = scale(b, h, scale.rows() > 1 ? i : 0, 0);
      std::ranges::transform(std::span(real.row(b, h, i), static_cast<size_t>(real.columns())),
                             codes.row(b, h, i), [=](float value) { return value / divisor; });
    });
  }
}

Slots StoredAttention::pack(const char* offsets_name, Index Sequence::*length, Index padded) {
  const std::vector<Index> each = lengths(length);
  std::vector<int32_t> offsets(each.size() + 1);
  std::partial_sum(each.begin(), each.end(), offsets.begin() + 1);
  const Index tokens = (is_static() ? std::ssize(each) * padded : offsets.back()) + c_.spare_tokens;
  add_indices(offsets_name, std::move(offsets));
  return packed_slots(each, tokens);
}

void StoredAttention::store_queries() {
  query_slots_ = pack("cu_seqlens_q", &Sequence::queries, problem_.q.rows());
  const auto held = [&](Index b) { return KeyRange{0, sequences_[b].queries}; };
  for (StoredTensor& tensor : tensors_) {
    if (!is_by_token(tensor, Dim::kQueries)) continue;
    const Operand& operand = operand_named(tensor.name);
    if (operand.follows_layout) tensor.layout = Layout::kBshd;
    if (tensor.is_output) {
      tensor.values.shape = {1, tensor.values.shape[1], query_slots_.inner, tensor.values.shape[3]};
    } else if (operand.pass == Pass::kBackward) {
      replace(tensor, scattered(tensor.values, query_slots_, held,
                                [](std::span<float> row, Index) { std::ranges::fill(row, 0.0F); }));
    } else {
      const auto fill = filler(c_, MaskedKeys::kPlain, tensor.values.type, tensor.dims[3] == Dim::kNone);
      replace(tensor, scattered(tensor.values, query_slots_, held, fill));
    }
  }
}

void StoredAttention::page() {
  const Index size = c_.page_size;
  const Index most_used = std::ssize(sequences_) * ceil_div(problem_.k.rows(), size);
  const Index capacity = is_static() && c_.page_table < Pages::kHigh ? most_used + most_used / 4 + 4 : 0;
  pool_ = PagePool(page_table_for(c_, sequences_), std::max(capacity, variation_.least_pages));
  if (variation_.compact_gap > 0) pool_.compact(variation_.compact_gap);
  key_slots_ = pool_.slots(sequences_, size);

  const Draw draws(c_.seed, kUnusedStream);
  const auto unused_entry = [&](size_t place) {
    const Draw draw = draws[-1][static_cast<Index>(place)];
    return c_.unused_entries == UnusedEntries::kAny
               ? kWildEntries[draw.below(2)]
               : static_cast<int32_t>(pool_.ids[pool_.free[draw.below(std::ssize(pool_.free))]]);
  };
  const Index width = std::max<Index>(1, ceil_div(max_kv_len(), size)) + c_.spare_entries;
  std::vector<int32_t> table, indptr{0}, indices, last_lengths, kv_lens;
  for (size_t b = 0; b < sequences_.size(); ++b) {
    for (const Index place : pool_.table[b]) indices.push_back(static_cast<int32_t>(pool_.ids[place]));
    table.insert(table.end(), indices.begin() + indptr.back(), indices.end());
    while (table.size() < (b + 1) * width) table.push_back(unused_entry(table.size()));
    indptr.push_back(static_cast<int32_t>(indices.size()));
    const Index paged = sequences_[b].paged;
    last_lengths.push_back(static_cast<int32_t>(paged == 0 ? 0 : (paged - 1) % size + 1));
    kv_lens.push_back(static_cast<int32_t>(sequences_[b].keys));
  }
  while (is_static() && std::ssize(indices) < most_used) indices.push_back(unused_entry(indices.size()));
  add_indices("page_table", std::move(table), width);
  add_indices("kv_indptr", std::move(indptr));
  add_indices("kv_indices", std::move(indices));
  add_indices("last_page_len", std::move(last_lengths));
  if (problem_.kv_lens.empty()) add_indices("kv_lens", std::move(kv_lens));
}

void StoredAttention::store_keys() {
  if (c_.is_paged()) {
    page();
  } else if (c_.kv_storage == Storage::kPacked) {
    key_slots_ = pack("cu_seqlens_k", &Sequence::keys, problem_.k.rows());
  } else {
    key_slots_ = dense_slots(lengths(&Sequence::paged), problem_.k.rows());
  }
  // A server frees the pages that lie before the window.
  const bool frees_pages = c_.is_paged() && problem_.window_left && c_.unused_keys != MaskedKeys::kPlain &&
                           c_.page_table != Pages::kShared;
  const auto held = [&](Index b) {
    const Sequence& sequence = sequences_[b];
    const Index unseen = frees_pages ? std::min(keys_in_reach(problem_, b, 0).first, sequence.cached) : 0;
    return KeyRange{unseen / c_.page_size * c_.page_size,
                    variation_.after_appending ? sequence.paged : sequence.cached};
  };
  for (StoredTensor& tensor : tensors_) {
    if (!is_by_token(tensor, Dim::kKeys)) continue;
    if (c_.kv_storage == Storage::kPacked) tensor.layout = Layout::kBshd;
    if (pool_.is_sparse()) tensor.pages = pool_.ids;
    if (tensor.is_output) {
      tensor.values.shape = {1, tensor.values.shape[1], key_slots_.inner, tensor.values.shape[3]};
      continue;
    }
    const bool is_scale = tensor.dims[3] == Dim::kNone;
    tensor.is_appended_to = c_.appends && !is_scale;
    Tensor<float>& stored = replace(
        tensor,
        scattered(tensor.values, key_slots_, held, filler(c_, c_.unused_keys, tensor.values.type, is_scale)));
    if (variation_.after_appending && c_.kv_dtype && !is_scale) round_in_place(*c_.kv_dtype, stored.values());
    if (!variation_.change_v || tensor.dims[3] != Dim::kValueChannels) continue;
    variation_.change_v(key_slots_, stored);
    if (StoredTensor* const new_v = find("v_new")) replace(*new_v, Tensor<float>(new_v->values.shape));
  }
}

// They take the mask's place.
void StoredAttention::add_key_indices() {
  std::erase_if(tensors_, [](const StoredTensor& tensor) { return tensor.name == std::string_view("mask"); });
  const Slots queries = c_.q_storage == Storage::kPacked
                            ? query_slots_
                            : dense_slots(lengths(&Sequence::queries), problem_.q.rows());
  std::vector<std::vector<int32_t>> lists(static_cast<size_t>(queries.count()));
  std::vector<uint8_t> visible(static_cast<size_t>(problem_.k.rows()));
  auto width = static_cast<size_t>(c_.top_k);
  for (Index b = 0; b < std::ssize(sequences_); ++b) {
    for (Index i = 0; i < sequences_[b].queries; ++i) {
      std::vector<int32_t>& list = lists[queries.of[b][i]];
      for (auto [n, end] = visible_keys(problem_, b, 0, i, visible); n < end; ++n) {
        const Index slot = key_slots_.of[b][n];
        if (visible[n] != 0)
          list.push_back(
              static_cast<int32_t>(pool_.ids[slot / c_.page_size] * c_.page_size + slot % c_.page_size));
      }
      width = std::max(width, list.size());
    }
  }
  std::vector<int32_t> indices;
  for (size_t token = 0; token < lists.size(); ++token) {
    std::vector<int32_t>& list = lists[token];
    list.resize(width, -1);
    // An invariant kernel is promised the same order, wherever the row is.
    const Draw draw = Draw(c_.seed, kUnusedStream)[-2][std::ranges::count(list, -1)];
    for (Index n = std::ssize(list) - 1; n > 0; --n) std::swap(list[n], list[draw[n].below(n + 1)]);
    indices.insert(indices.end(), list.begin(), list.end());
  }
  add_indices("key_indices", std::move(indices), static_cast<Index>(width));
}

void StoredAttention::join_k_and_v() {
  if (!c_.v_in_k && c_.kv_pool == KvPool::kSeparate) return;
  tensors_.push_front(*find("k"));
  StoredTensor &whole = tensors_.front(), &v = *find("v");
  whole.name = "kv";
  StoredTensor& k = *find("k");
  Shape shape = k.values.shape;
  if (c_.kv_pool == KvPool::kPages) {
    shape[0] *= k.step = v.step = 2;
    v.origin[0] = 1;
    whole.pages.clear();
    for (const Index page : k.pages) whole.pages.insert(whole.pages.end(), {2 * page, 2 * page + 1});
  } else if (c_.kv_pool == KvPool::kChannels) {
    v.origin[3] = shape[3];
    shape[3] += v.values.shape[3];
  }
  // V comes last, so that a probe's V holds where it is part of K.
  Tensor<float> joined(shape);
  for (StoredTensor* part : {&k, &v}) {
    parallel_rows(part->values.shape, [&](Index b, Index h, Index n) {
      std::copy_n(row_of<float>(part->values, b, h, n), part->values.shape[3],
                  joined.row(part->origin[0] + b * part->step, h, n) + part->origin[3]);
    });
    part->whole = whole.name;
    part->is_appended_to = false;
  }
  replace(whole, std::move(joined));
}

void StoredAttention::gather(PerOutput<Tensor<float>>& results) const {
  for (size_t output = 0; output < kOutputs.size(); ++output) {
    Tensor<float>& result = *each_output(results)[output];
    const Dims& dims = kOutputs[output].dims;
    const bool by_query = has_query_rows(output);
    const bool is_given =
        std::ranges::count(tensors_, std::string_view(kOutputNames[output]), &StoredTensor::name) > 0;
    if (!is_given || (output == kLseIndex && !c_.return_lse)) continue;
    const Slots& slots = by_query ? query_slots_ : key_slots_;
    if (dims[0] == Dim::kBatch && dims[3] != Dim::kKeys && !slots.of.empty()) {
      Tensor<float> dense(kOutputs[output].form(problem_).shape);
      parallel_rows(dense.shape(), [&](Index b, Index h, Index i) {
        if (i < std::ssize(slots.of[b]))
          std::copy_n(slots.row(result, slots.of[b][i], h), dense.columns(), dense.row(b, h, i));
      });
      result = std::move(dense);
    } else if (by_query && !problem_.q_lens.empty() && result.batch() == problem_.q.batch()) {
      for_each_row(result.shape(), [&](Index b, Index h, Index i) {
        if (i >= problem_.q_len(b)) std::fill_n(result.row(b, h, i), result.columns(), 0.0F);
      });
    }
  }
}

}  // namespace attncheck
