// The faults that only a GPU can have. Each overrides one step of the simple kernel.
#include "kernels/faults/cuda/listing.cuh"

namespace attncheck::kernels::cuda::simple {
namespace {

struct HeadDimCap : Steps {
  static unsigned threads(int64_t channels) { return std::min(Steps::threads(channels), 32U); }
};

struct MissingBarrier : Steps {
  __device__ static void publish_chunk() { __syncwarp(); }
};

struct ReadPastEnd : Steps {
  __device__ static int rows_to_sum(int rows_in_chunk) { return (rows_in_chunk + 3) / 4 * 4; }
};

struct Offset32Bit : Steps {
  __device__ static int64_t row_offset(const attncheck_tensor& tensor, int64_t batch, int64_t head,
                                       int64_t row) {
    return static_cast<int32_t>(offset_of(tensor, batch, head, row));
  }
};

struct GridLimit : Steps {
  static unsigned grid_height(int64_t heads) { return static_cast<unsigned>(heads); }
};

struct WrongStream : Steps {
  static cudaStream_t stream(const attncheck_context& /*context*/) { return nullptr; }
};

Catalogue faults() {
  Catalogue kernels;
  kernels.add(listing<HeadDimCap>(
      "cuda-head-dim-cap",
      "blockDim.x is capped at 32 while threadIdx.x indexes the channel (mni-ml/framework PR 39)",
      ATTNCHECK_ZEROED_OUTPUTS));
  kernels.add(listing<MissingBarrier>("cuda-missing-barrier",
                                      "only the warp, not the block, waits for scores in shared memory"));
  kernels.add(listing<ReadPastEnd>(
      "cuda-read-past-end", "rows are summed in fours, so up to three past the end get a weight of 0"));
  kernels.add(listing<Offset32Bit>("cuda-offset-32-bit", "a row's offset is held in 32 bits"));
  kernels.add(
      listing<GridLimit>("cuda-grid-limit", "batch * heads goes into gridDim.y, which ends at 65,535"));
  kernels.add(
      listing<WrongStream>("cuda-wrong-stream", "the launch goes to the default stream, not the caller's"));
  return kernels;
}

}  // namespace
}  // namespace attncheck::kernels::cuda::simple

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  static const attncheck::kernels::Catalogue catalogue = attncheck::kernels::cuda::simple::faults();
  return catalogue.at(index);
}
