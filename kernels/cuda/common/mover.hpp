// Moves a mesh's tensors within one GPU.
#pragma once

#include "kernels/sharded/mover.hpp"

namespace attncheck::kernels::cuda {

class DeviceMover : public Mover {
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
  // The last blocks of `mask` may also be cut short, and it may have any strides.
  void classify_blocks(const attncheck_tensor& block_map, const attncheck_tensor& mask, int64_t block_q,
                       int64_t block_kv, void* stream) const override;
};

}  // namespace attncheck::kernels::cuda
