#include "kernels/cuda/common/elements.cuh"
#include "kernels/cuda/common/mover.hpp"
#include "kernels/cuda/common/runtime.hpp"

namespace attncheck::kernels::cuda {
namespace {

constexpr int kThreads = 256;

// One thread for each element of walked(). A list maps its rows or columns to those of one side, or by a
// negative entry to none.
struct Transfer {
  attncheck_tensor to, from;
  bool adds = false;
  const int32_t *to_rows = nullptr, *from_rows = nullptr, *from_columns = nullptr;
  int64_t batch_of_rank = INT64_MAX;  // walked() stacks the ranks, and each has its own lists

  __host__ __device__ const attncheck_tensor& walked() const { return to_rows == nullptr ? to : from; }
};

const int32_t* list_in(const attncheck_tensor& list) {
  return present(list) ? static_cast<const int32_t*>(list.data) : nullptr;
}

__device__ int64_t looked_up(const int32_t* lists, int64_t rank, int64_t length, int64_t n) {
  return lists == nullptr ? n : lists[rank * length + n];
}

__global__ void transfer_kernel(const __grid_constant__ Transfer transfer) {
  const attncheck_tensor& to = transfer.to;
  const attncheck_tensor& from = transfer.from;
  const int64_t* shape = transfer.walked().shape;
  int64_t index = thread_in_grid();
  const int64_t column = take_coordinate(index, shape[3]);
  const int64_t row = take_coordinate(index, shape[2]);
  const int64_t head = take_coordinate(index, shape[1]);
  if (index >= shape[0]) return;
  const int64_t rank = index / transfer.batch_of_rank;
  const int64_t batch = index % transfer.batch_of_rank;
  const int64_t to_row = looked_up(transfer.to_rows, rank, shape[2], row);
  const int64_t from_row = looked_up(transfer.from_rows, rank, shape[2], row);
  const int64_t from_column = looked_up(transfer.from_columns, rank, shape[3], column);
  if (to_row < 0 || from_row < 0 || from_column < 0) return;
  const int64_t target = offset_of(to, transfer.to_rows == nullptr ? index : batch, head, to_row, column);
  const int64_t source =
      offset_of(from, transfer.from_rows == nullptr ? index : batch, head, from_row, from_column);
  if (transfer.adds) {
    element<float>(to, target) += load_float(from, source);
  } else if (to.dtype == ATTNCHECK_UINT8) {
    element<uint8_t>(to, target) = element<uint8_t>(from, source);
  } else if (to.dtype == ATTNCHECK_INT32) {
    element<int32_t>(to, target) = element<int32_t>(from, source);
  } else {
    store_float(to, target, load_float(from, source));
  }
}

void launch_transfer(Transfer transfer, void* stream) {
  transfer.to = with_four_axes(transfer.to);
  transfer.from = with_four_axes(transfer.from);
  const unsigned blocks = grid_of(ceil_div(element_count(transfer.walked()), kThreads));
  if (blocks == 0) return;
  transfer_kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(transfer);
  check_launch("copying a tensor");
}

// One thread for each element of `from`. Where `to` has one batch row, the threads of a rank's first add
// those of all, so that no sum depends on timing.
__global__ void scatter_add_kernel(const attncheck_tensor to, const attncheck_tensor from,
                                   const int32_t* rows, const int32_t* columns, int64_t batch_of_rank) {
  int64_t index = thread_in_grid();
  const int64_t column = take_coordinate(index, from.shape[3]);
  const int64_t row = take_coordinate(index, from.shape[2]);
  const int64_t head = take_coordinate(index, from.shape[1]);
  const int64_t rank = index / batch_of_rank;
  const int64_t batch = index % batch_of_rank;
  if (index >= from.shape[0] || batch >= to.shape[0]) return;
  const int64_t to_row = looked_up(rows, rank, from.shape[2], row);
  const int64_t to_column = looked_up(columns, rank, from.shape[3], column);
  if (to_row < 0 || to_column < 0) return;
  float sum = 0.0F;
  for (int64_t n = 0; n < batch_of_rank / to.shape[0]; ++n)
    sum += element<float>(from, offset_of(from, index + n, head, row, column));
  element<float>(to, offset_of(to, batch, head, to_row, to_column)) += sum;
}

__global__ void fill_kernel(float* to, int64_t count, float value) {
  if (thread_in_grid() < count) to[thread_in_grid()] = value;
}

// One warp for each row.
__global__ void merge_kernel(const PartialAttention merged, const PartialAttention part, int64_t rows) {
  const int64_t row = thread_in_grid() / kWarpSize;
  if (row >= rows) return;
  const float lse = element<float>(merged.lse, row);
  const float part_lse = element<float>(part.lse, row);
  if (part_lse == -INFINITY) return;
  const float highest = fmaxf(lse, part_lse);
  const float own = expf(lse - highest);
  const float added = expf(part_lse - highest);
  const float own_share = own / (own + added);
  const float added_share = added / (own + added);
  const int64_t channels = merged.out.shape[3];
  for (int64_t channel = threadIdx.x % kWarpSize; channel < channels; channel += kWarpSize) {
    float& out = element<float>(merged.out, row * channels + channel);
    out = own_share * out + added_share * element<float>(part.out, row * channels + channel);
  }
  __syncwarp();  // every lane has read the LSE
  if (threadIdx.x % kWarpSize == 0) element<float>(merged.lse, row) = highest + log1pf(fminf(own, added));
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
  launch_transfer({.to = to, .from = from}, stream);
}

void DeviceMover::add(const attncheck_tensor& to, const attncheck_tensor& from, void* stream) const {
  launch_transfer({.to = to, .from = from, .adds = true}, stream);
}

void DeviceMover::gather(const attncheck_tensor& to, const attncheck_tensor& from,
                         const attncheck_tensor& rows, const attncheck_tensor& columns, void* stream) const {
  launch_transfer({.to = to,
                   .from = broadcastable(from),
                   .from_rows = list_in(rows),
                   .from_columns = list_in(columns),
                   .batch_of_rank = batch_of_rank(to, rows)},
                  stream);
}

void DeviceMover::scatter(const attncheck_tensor& to, const attncheck_tensor& from,
                          const attncheck_tensor& rows, void* stream) const {
  launch_transfer(
      {.to = to, .from = from, .to_rows = list_in(rows), .batch_of_rank = batch_of_rank(from, rows)}, stream);
}

void DeviceMover::scatter_add(const attncheck_tensor& to, const attncheck_tensor& from,
                              const attncheck_tensor& rows, const attncheck_tensor& columns,
                              void* stream) const {
  scatter_add_kernel<<<grid_of(ceil_div(element_count(from), kThreads)), kThreads, 0,
                       static_cast<cudaStream_t>(stream)>>>(to, from, list_in(rows), list_in(columns),
                                                            batch_of_rank(from, rows));
  check_launch("adding to a tensor's rows and columns");
}

void DeviceMover::merge(const PartialAttention& merged, const PartialAttention& part, void* stream) const {
  const int64_t rows = element_count(merged.lse);
  merge_kernel<<<grid_of(ceil_div(rows, kThreads / kWarpSize)), kThreads, 0,
                 static_cast<cudaStream_t>(stream)>>>(merged, part, rows);
  check_launch("merging partial results");
}

void DeviceMover::fill(const attncheck_tensor& to, float value, void* stream) const {
  const int64_t count = element_count(to);
  fill_kernel<<<grid_of(ceil_div(count, kThreads)), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      static_cast<float*>(to.data), count, value);
  check_launch("filling a tensor");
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
