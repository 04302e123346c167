#include "kernels/cuda/hopper/layouts.hpp"

#include <numeric>

#include "kernels/cuda/common/mover.hpp"
#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/hopper/tiling.hpp"

namespace attncheck::kernels::cuda::hopper {
namespace {

constexpr int64_t kVectorBytes = 16;
constexpr int64_t kStrideLimit = int64_t{1} << 40;

// An axis of size 1 is never stepped along, so its own stride may be anything.
int64_t stride_bytes(const attncheck_tensor& tensor, int axis) {
  return tensor.shape[axis] == 1 ? kVectorBytes : tensor.stride[axis] * element_bytes(tensor.dtype);
}

// Asking the runtime for it keeps the library loadable on a machine without a driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found{};
#if CUDART_VERSION >= 12050
  const cudaError_t status =
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, &found);
#else
  const cudaError_t status =
      cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, &found);
#endif
  check(status, "looking up cuTensorMapEncodeTiled");
  if (found != cudaDriverEntryPointSuccess)
    throw std::runtime_error("the driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

bool has_vector_rows(const attncheck_tensor& tensor) {
  for (int axis = 0; axis < 3; ++axis) {
    if (stride_bytes(tensor, axis) % kVectorBytes != 0) return false;
  }
  return tensor.stride[3] == 1 && tensor.shape[3] % kVectorChannels == 0 &&
         tensor.shape[3] * element_bytes(tensor.dtype) % kVectorBytes == 0 &&
         reinterpret_cast<uintptr_t>(tensor.data) % kVectorBytes == 0;
}

bool fits_tensor_map(const attncheck_tensor& tensor) {
  for (int axis = 0; axis < 3; ++axis) {
    if (stride_bytes(tensor, axis) <= 0 || stride_bytes(tensor, axis) >= kStrideLimit) return false;
  }
  return has_vector_rows(tensor);
}

CUtensorMap tensor_map_of(const attncheck_tensor& tensor, int tokens) {
  static const auto encode = find_encoder();
  // The driver lists axes from the innermost out.
  cuuint64_t shape[4];
  cuuint64_t strides[3];
  for (int axis = 0; axis < 4; ++axis) shape[3 - axis] = static_cast<cuuint64_t>(tensor.shape[axis]);
  for (int axis = 0; axis < 3; ++axis)
    strides[2 - axis] = static_cast<cuuint64_t>(stride_bytes(tensor, axis));
  const cuuint32_t box[4] = {kPanelChannels, static_cast<cuuint32_t>(tokens), 1, 1};
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  CUtensorMap map{};
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, tensor.data, shape, strides, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    throw std::runtime_error("cuTensorMapEncodeTiled returned " + std::to_string(result));
  return map;
}

attncheck_tensor words_of(attncheck_tensor cache) {
  if (element_bytes(cache.dtype) != 1) return cache;
  for (int axis = 0; axis < 3; ++axis) cache.stride[axis] /= 2;
  cache.shape[3] /= 2;
  cache.dtype = ATTNCHECK_FP16;
  return cache;
}

Paging paging_of(const attncheck_attention& call, int tile_keys) {
  if (!present(call.page_table)) return {nullptr, 0, 0, tile_keys};
  const auto page_size = static_cast<int>(call.k.shape[2]);
  const int box_tokens = std::gcd(page_size, tile_keys);
  return {static_cast<const int32_t*>(call.page_table.data), static_cast<int>(call.page_table.shape[1]),
          page_size, box_tokens % kSwizzledTokens == 0 ? box_tokens : 0};
}

CUtensorMap tensor_map_of(const attncheck_tensor& words, const Paging& paging) {
  return tensor_map_of(words, std::max(paging.box_tokens, kSwizzledTokens));
}

void Repacking::add(attncheck_tensor& tensor, std::vector<Copy>& copies, Arena& arena) {
  if (fits_tensor_map(tensor)) return;
  const int64_t* shape = tensor.shape;
  const attncheck_tensor padded =
      arena.take(tensor.dtype, {shape[0], shape[1], shape[2], round_up(shape[3], kVectorChannels)});
  copies.push_back({tensor, slice(padded, 3, 0, shape[3])});
  tensor = copies.back().packed;
}

void Repacking::pack_inputs(void* stream) const {
  for (const Copy& input : inputs_) {
    const attncheck_tensor padded = slice(input.packed, 3, 0, input.packed.stride[2]);
    if (padded.shape[3] > input.packed.shape[3]) DeviceMover().zero(padded, stream);
    DeviceMover().copy(input.packed, input.original, stream);
  }
}

void Repacking::unpack_outputs(void* stream) const {
  for (const Copy& output : outputs_) DeviceMover().copy(output.original, output.packed, stream);
}

}  // namespace attncheck::kernels::cuda::hopper
