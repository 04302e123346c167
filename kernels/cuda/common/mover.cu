#include "kernels/cuda/common/elements.cuh"
#include "kernels/cuda/common/mover.hpp"
#include "kernels/cuda/common/runtime.hpp"

namespace attncheck::kernels::cuda {
namespace {

constexpr int kThreads = 256;

enum class Transfer { kCopy, kAdd };

__global__ void transfer_kernel(const attncheck_tensor to, const attncheck_tensor from, Transfer transfer) {
  int64_t index = thread_in_grid();
  const int64_t column = take_coordinate(index, to.shape[3]);
  const int64_t row = take_coordinate(index, to.shape[2]);
  const int64_t head = take_coordinate(index, to.shape[1]);
  if (index >= to.shape[0]) return;
  const int64_t target = offset_of(to, index, head, row, column);
  const int64_t source = offset_of(from, index, head, row, column);
  if (transfer == Transfer::kAdd) {
    element<float>(to, target) += load_float(from, source);
  } else if (to.dtype == ATTNCHECK_UINT8) {
    element<uint8_t>(to, target) = element<uint8_t>(from, source);
  } else if (to.dtype == ATTNCHECK_INT32) {
    element<int32_t>(to, target) = element<int32_t>(from, source);
  } else {
    store_float(to, target, load_float(from, source));
  }
}

void launch_transfer(const attncheck_tensor& to, const attncheck_tensor& from, Transfer transfer,
                     void* stream) {
  const unsigned blocks = grid_of(ceil_div(element_count(to), kThreads));
  if (blocks == 0) return;
  transfer_kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(with_four_axes(to),
                                                                              with_four_axes(from), transfer);
  check_launch("copying a tensor");
}

// One thread block for each block of the mask; its warps take the rows in turn.
__global__ void classify_kernel(const attncheck_tensor block_map, const attncheck_tensor mask,
                                int64_t block_q, int64_t block_kv) {
  int64_t index = blockIdx.x;
  const int64_t first_key = take_coordinate(index, block_map.shape[3]) * block_kv;
  const int64_t first_query = take_coordinate(index, block_map.shape[2]) * block_q;
  const int64_t head = take_coordinate(index, block_map.shape[1]);
  const int64_t query_end = min(first_query + block_q, mask.shape[2]);
  const int64_t key_end = min(first_key + block_kv, mask.shape[3]);

  bool any = false;
  bool all = true;
  for (int64_t query = first_query + threadIdx.x / kWarpSize; query < query_end;
       query += kThreads / kWarpSize) {
    for (int64_t key = first_key + threadIdx.x % kWarpSize; key < key_end; key += kWarpSize) {
      const bool visible = element<uint8_t>(mask, offset_of(mask, index, head, query, key)) != 0;
      any |= visible;
      all &= visible;
    }
  }
  any = __syncthreads_or(any) != 0;
  all = __syncthreads_and(all) != 0;
  if (threadIdx.x == 0) {
    element<uint8_t>(block_map, blockIdx.x) =
        !any ? ATTNCHECK_BLOCK_EMPTY : (all ? ATTNCHECK_BLOCK_FULL : ATTNCHECK_BLOCK_PARTIAL);
  }
}

}  // namespace

void DeviceMover::copy(const attncheck_tensor& to, const attncheck_tensor& from, void* stream) const {
  launch_transfer(to, from, Transfer::kCopy, stream);
}

void DeviceMover::add(const attncheck_tensor& to, const attncheck_tensor& from, void* stream) const {
  launch_transfer(to, from, Transfer::kAdd, stream);
}

void DeviceMover::zero(const attncheck_tensor& to, void* stream) const {
  const auto bytes = static_cast<size_t>(element_count(to) * element_bytes(to.dtype));
  check(cudaMemsetAsync(to.data, 0, bytes, static_cast<cudaStream_t>(stream)), "zeroing a tensor");
}

// From pageable memory, the runtime has taken its own copy by the time it returns.
void DeviceMover::upload(const attncheck_tensor& to, std::span<const int32_t> values, void* stream) const {
  check(cudaMemcpyAsync(to.data, values.data(), values.size_bytes(), cudaMemcpyHostToDevice,
                        static_cast<cudaStream_t>(stream)),
        "uploading positions");
}

void DeviceMover::classify_blocks(const attncheck_tensor& block_map, const attncheck_tensor& mask,
                                  int64_t block_q, int64_t block_kv, void* stream) const {
  classify_kernel<<<grid_of(element_count(block_map)), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      block_map, mask, block_q, block_kv);
  check_launch("classing a mask's blocks");
}

}  // namespace attncheck::kernels::cuda
