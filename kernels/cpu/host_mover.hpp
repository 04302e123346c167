#pragma once

#include "kernels/sharded/mover.hpp"

namespace attncheck::kernels {

class HostMover : public Mover {
 public:
  void copy(const attncheck_tensor& to, const attncheck_tensor& from, void* stream) const override;
  void add(const attncheck_tensor& to, const attncheck_tensor& from, void* stream) const override;
  void gather(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
              const attncheck_tensor& columns, void* stream) const override;
  void scatter(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
               void* stream) const override;
  void scatter_add(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
                   const attncheck_tensor& columns, void* stream) const override;
  void merge(const PartialAttention& merged, const PartialAttention& part, void* stream) const override;
  void fill(const attncheck_tensor& to, float value, void* stream) const override;
  void zero(const attncheck_tensor& to, void* stream) const override;
  void upload(const attncheck_tensor& to, std::span<const int32_t> values, void* stream) const override;
  void classify_blocks(const attncheck_tensor& block_map, const attncheck_tensor& mask, int64_t block_q,
                       int64_t block_kv, void* stream) const override;

 protected:
  // One row of `merge`.
  virtual void merge_row(std::span<float> out, float& lse, std::span<const float> part, float part_lse) const;
};

}  // namespace attncheck::kernels
