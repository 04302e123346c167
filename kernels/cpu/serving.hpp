// Packed tokens, pages, index lists, new keys and scales change where a value is, and no equation. This finds
// each sequence's tokens, copies them into dense tensors with a length for each row, and calls a dense
// kernel.
//
// Each step is a small virtual function, so that a planted fault or a variant replaces just one.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/common/ragged.hpp"
#include "kernels/cpu/flash.hpp"

namespace attncheck::kernels {

// A token's indices on the first and third axes. A dense tensor has a page for each sequence, and a packed
// one has a single page.
struct Place {
  int64_t page, slot;

  Place operator+(int64_t tokens) const { return {page, slot + tokens}; }
};

struct Sequence {
  Place queries;  // the first one; its new keys have the same places
  int64_t q_len, kv_len;
  std::vector<std::optional<Place>> cached;  // for each key in the cache, unless it is not to be read
};

// Zeroed dense tensors that last as long as this does.
class Buffers {
 public:
  attncheck_tensor take(uint32_t dtype, std::initializer_list<int64_t> shape);
  void* take_bytes(size_t bytes);

 private:
  std::vector<std::vector<std::byte>> blocks_;
};

class Serving : public AttentionKernel {
 public:
  // `dense` must take q_lens and per-sequence alignment, and float32 for any tensor but Q.
  Serving(std::shared_ptr<const AttentionKernel> dense, bool appends)
      : dense_(std::move(dense)), appends_(appends) {}

  std::string refusal(const Call& call) const override;
  size_t workspace_bytes(const Call& call) const override;
  void forward(const Call& call, attncheck_context& context) const override;
  void backward(const Call& call, attncheck_context& context) const override;

 protected:
  // Lengths and tables: serving_plan.cpp.
  virtual Place first_query(const Call& call, int64_t b) const;
  virtual int64_t q_len(const Call& call, int64_t b) const;
  virtual int64_t kv_len(const Call& call, int64_t b) const;
  // The keys before it are outside every window, and a server may have freed their pages.
  virtual int64_t first_key(const Call& call, int64_t b) const;
  virtual int64_t page_at(const Call& call, int64_t b, int64_t entry) const;
  virtual Place key_place(const Call& call, int64_t b, int64_t n) const;
  virtual Sequence sequence(const Call& call, int64_t b) const;
  // The slots in the index list of query i, without the entries of -1.
  virtual std::vector<int64_t> listed_slots(const Call& call, int64_t b, int64_t i) const;
  std::span<const int32_t> index_list(const Call& call, int64_t b, int64_t i) const;
  // With index lists, each query is a sequence of its own.
  virtual std::vector<Sequence> plan(const Call& call) const;

  // One token of one head: serving_tokens.cpp.
  virtual int64_t offset(const attncheck_tensor& tensor, Place place, int64_t h) const;
  virtual float decode(uint32_t dtype, uint8_t code) const;
  virtual float scale_at(const attncheck_tensor& scales, Place place, int64_t h) const;
  // The real values. `scales` may be absent.
  virtual void load_token(const attncheck_tensor& tensor, const attncheck_tensor& scales, Place place,
                          int64_t h, std::span<float> row) const;
  void store_token(const attncheck_tensor& tensor, Place place, int64_t h, std::span<const float> row) const;
  virtual void load_query(const Call& call, Place place, int64_t h, std::span<float> q) const;
  virtual void load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                           std::span<float> v) const;
  virtual void load_new(const Call& call, Place place, int64_t h, std::span<float> k,
                        std::span<float> v) const;
  // The reverse of load_token.
  virtual void store_cached(const attncheck_tensor& cache, const attncheck_tensor& scales, Place place,
                            int64_t h, std::span<float> row) const;
  // Where the new key of query i goes.
  virtual Place append_place(const Call& call, int64_t b, int64_t i) const;
  virtual void append(const Call& call, int64_t b) const;

  // Between a sequence and batch row b of the dense call: serving.cpp.
  virtual attncheck_tensor with_shared_axes(const attncheck_tensor& pairs) const;
  void load_queries(const Call& call, const Sequence& sequence, const Call& dense, int64_t b) const;
  virtual void load_keys(const Call& call, const Sequence& sequence, const Call& dense, int64_t b) const;
  virtual void store_results(const Call& call, const Sequence& sequence, const Call& dense, int64_t b) const;
  virtual void store_gradients(const Call& call, const Sequence& sequence, const Call& dense,
                               int64_t b) const;
  // The dense call, with its inputs loaded.
  virtual Call gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const;

 private:
  using Pass = decltype(&AttentionKernel::forward);
  using CodeValues = std::array<float, 256>;

  const CodeValues& values_of_codes(uint32_t dtype) const;
  void run(Pass pass, Call dense, attncheck_context& context) const;
  void attend(const Call& call, std::span<const Sequence> sequences, attncheck_context& context) const;
  void copy_tokens(const attncheck_tensor& to, Place to_first, const attncheck_tensor& from, Place from_first,
                   int64_t count) const;

  std::shared_ptr<const AttentionKernel> dense_;
  bool appends_;
  mutable std::map<uint32_t, CodeValues> code_values_;  // by type
};

}  // namespace attncheck::kernels
