// A problem's tensors as a kernel gets them: packed, paged, quantised, or views of one another.
#pragma once

#include <deque>

#include "fuzz/case/operand.hpp"
#include "fuzz/storage/slots.hpp"

namespace attncheck {

struct StoredTensor {
  const char* name;
  OperandValues values;  // an output has no data
  Dims dims;
  View view = View::kDense;
  Layout layout = Layout::kBhsd;
  bool is_output = false, is_appended_to = false;
  std::vector<Index> pages{};  // of a sparse pool: those that `values` has

  // A view of another, which comes before it.
  const char* whole = nullptr;
  Shape origin{};
  Index step = 1;  // along axis 0
};

// For the calls that the runner and the probes make beside a case's own.
struct StorageVariation {
  Index least_pages = 0;
  Index compact_gap = 0;  // see PagePool::compact
  bool after_appending = false;
  bool new_keys_between_codes = false;  // if they are codes; they still round to the same ones
  // Of the V that is packed or in the cache. The new keys' is then zero.
  std::function<void(const Slots&, Tensor<float>&)> change_v{};
};

// The case says how, and the problem has the sizes and the values. It must outlive this.
class StoredAttention {
 public:
  StoredAttention(const Case& c, const AttentionProblem& problem, StorageVariation variation = {});
  StoredAttention(const StoredAttention&) = delete;
  StoredAttention& operator=(const StoredAttention&) = delete;

  const std::deque<StoredTensor>& tensors() const { return tensors_; }
  const std::vector<Sequence>& sequences() const { return sequences_; }
  const PagePool& pool() const { return pool_; }
  const Slots& key_slots() const { return key_slots_; }  // none if the keys are held as the problem has them
  bool has_keys_beyond_range() const { return c_.new_values == NewValues::kBeyond; }
  Index max_q_len() const { return longest(&Sequence::queries, problem_.q.rows()); }
  Index max_kv_len() const { return longest(&Sequence::keys, problem_.k.rows()); }

  // Puts results back in the problem's form, with zeros in the rows that are not judged.
  void gather(PerOutput<Tensor<float>>& results) const;

 private:
  // The shapes and the maxima then suit any lengths, as a graph or a compiler needs.
  bool is_static() const { return c_.graph || c_.static_shapes; }
  Index longest(Index Sequence::*length, Index padded) const;
  std::vector<Index> lengths(Index Sequence::*length) const;
  StoredTensor* find(std::string_view name);
  Tensor<float>& replace(StoredTensor& tensor, Tensor<float> values);
  void add_indices(const char* name, std::vector<int32_t> indices, std::optional<Index> columns = {});
  bool is_by_token(const StoredTensor& tensor, Dim tokens) const;

  void share_rows();
  void add_new_keys();
  void store_codes();
  Slots pack(const char* offsets_name, Index Sequence::*length, Index padded);
  void store_queries();
  void page();
  void add_key_indices();
  void store_keys();
  void join_k_and_v();

  const Case& c_;
  const AttentionProblem& problem_;
  const StorageVariation variation_;
  std::vector<Sequence> sequences_;
  std::deque<StoredTensor> tensors_;
  std::deque<Tensor<float>> own_values_;
  std::deque<std::vector<int32_t>> own_indices_;
  Tensor<uint8_t> own_mask_;
  Slots query_slots_, key_slots_;
  PagePool pool_;
};

}  // namespace attncheck
