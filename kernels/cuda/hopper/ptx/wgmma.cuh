// The warpgroup matrix instruction: D[64, N] = A[64, 16] @ B[16, N], optionally plus D.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

namespace attncheck::kernels::cuda::hopper {

// Orders earlier register writes before the products that follow.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until only the last kPending commits may be unfinished.
template <int kPending>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler takes a product's result to be ready at once. This keeps its uses on their side of a wait.
template <int kCount>
__device__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

// from_shared takes descriptors of A and B, whose rows in memory run along the 16, or across it if
// transposed. from_registers always accumulates. It takes four registers of A, and a B whose rows run along
// N. Give it a fresh A each time: ptxas 13.0 was seen to overwrite one that had to last through a loop.
template <class Element, int N>
struct Wgmma;

// Inline assembly needs each accumulator spelled out, in the text and among the operands.
// clang-format off
#define ATTNCHECK_TEXT_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define ATTNCHECK_TEXT_16 ATTNCHECK_TEXT_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define ATTNCHECK_TEXT_24 ATTNCHECK_TEXT_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define ATTNCHECK_TEXT_32 ATTNCHECK_TEXT_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define ATTNCHECK_TEXT_40 ATTNCHECK_TEXT_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define ATTNCHECK_TEXT_48 ATTNCHECK_TEXT_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define ATTNCHECK_TEXT_56 ATTNCHECK_TEXT_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define ATTNCHECK_TEXT_64 ATTNCHECK_TEXT_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define ATTNCHECK_TEXT_72 ATTNCHECK_TEXT_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define ATTNCHECK_TEXT_80 ATTNCHECK_TEXT_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define ATTNCHECK_TEXT_88 ATTNCHECK_TEXT_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define ATTNCHECK_TEXT_96 ATTNCHECK_TEXT_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define ATTNCHECK_TEXT_104 ATTNCHECK_TEXT_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define ATTNCHECK_TEXT_112 ATTNCHECK_TEXT_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define ATTNCHECK_TEXT_120 ATTNCHECK_TEXT_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define ATTNCHECK_TEXT_128 ATTNCHECK_TEXT_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define ATTNCHECK_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ATTNCHECK_OPERANDS_8 ATTNCHECK_EIGHT(0)
#define ATTNCHECK_OPERANDS_16 ATTNCHECK_OPERANDS_8, ATTNCHECK_EIGHT(8)
#define ATTNCHECK_OPERANDS_24 ATTNCHECK_OPERANDS_16, ATTNCHECK_EIGHT(16)
#define ATTNCHECK_OPERANDS_32 ATTNCHECK_OPERANDS_24, ATTNCHECK_EIGHT(24)
#define ATTNCHECK_OPERANDS_40 ATTNCHECK_OPERANDS_32, ATTNCHECK_EIGHT(32)
#define ATTNCHECK_OPERANDS_48 ATTNCHECK_OPERANDS_40, ATTNCHECK_EIGHT(40)
#define ATTNCHECK_OPERANDS_56 ATTNCHECK_OPERANDS_48, ATTNCHECK_EIGHT(48)
#define ATTNCHECK_OPERANDS_64 ATTNCHECK_OPERANDS_56, ATTNCHECK_EIGHT(56)
#define ATTNCHECK_OPERANDS_72 ATTNCHECK_OPERANDS_64, ATTNCHECK_EIGHT(64)
#define ATTNCHECK_OPERANDS_80 ATTNCHECK_OPERANDS_72, ATTNCHECK_EIGHT(72)
#define ATTNCHECK_OPERANDS_88 ATTNCHECK_OPERANDS_80, ATTNCHECK_EIGHT(80)
#define ATTNCHECK_OPERANDS_96 ATTNCHECK_OPERANDS_88, ATTNCHECK_EIGHT(88)
#define ATTNCHECK_OPERANDS_104 ATTNCHECK_OPERANDS_96, ATTNCHECK_EIGHT(96)
#define ATTNCHECK_OPERANDS_112 ATTNCHECK_OPERANDS_104, ATTNCHECK_EIGHT(104)
#define ATTNCHECK_OPERANDS_120 ATTNCHECK_OPERANDS_112, ATTNCHECK_EIGHT(112)
#define ATTNCHECK_OPERANDS_128 ATTNCHECK_OPERANDS_120, ATTNCHECK_EIGHT(120)

// i0 to i4 number the inputs, which follow the `count` accumulators.
#define ATTNCHECK_WGMMA_OF(Element, type, n, count, i0, i1, i2, i3, i4) \
  template <> \
  struct Wgmma<Element, n> { \
    template <bool kTransposed = false> \
    __device__ static void from_shared(float (&d)[count], uint64_t a, uint64_t b, bool accumulate) { \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i2 ", 0;" \
                   "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
                   " {" ATTNCHECK_TEXT_##count "}, %" #i0 ", %" #i1 ", p, 1, 1, %" #i3 ", %" #i3 "; }" \
                   : ATTNCHECK_OPERANDS_##count \
                   : "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{kTransposed})); \
    } \
    __device__ static void from_registers(float (&d)[count], const uint32_t* a, uint64_t b) { \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
                   " {" ATTNCHECK_TEXT_##count "}, {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 \
                   ", 1, 1, 1, 1;" \
                   : ATTNCHECK_OPERANDS_##count \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
    } \
  };
#define ATTNCHECK_WGMMA(...) \
  ATTNCHECK_WGMMA_OF(__nv_bfloat16, "bf16", __VA_ARGS__) \
  ATTNCHECK_WGMMA_OF(__half, "f16", __VA_ARGS__)

ATTNCHECK_WGMMA(32, 16, 16, 17, 18, 19, 20)
ATTNCHECK_WGMMA(48, 24, 24, 25, 26, 27, 28)
ATTNCHECK_WGMMA(64, 32, 32, 33, 34, 35, 36)
ATTNCHECK_WGMMA(80, 40, 40, 41, 42, 43, 44)
ATTNCHECK_WGMMA(96, 48, 48, 49, 50, 51, 52)
ATTNCHECK_WGMMA(128, 64, 64, 65, 66, 67, 68)
ATTNCHECK_WGMMA(192, 96, 96, 97, 98, 99, 100)
ATTNCHECK_WGMMA(256, 128, 128, 129, 130, 131, 132)
// clang-format on

}  // namespace attncheck::kernels::cuda::hopper
