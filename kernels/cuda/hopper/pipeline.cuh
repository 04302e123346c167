// One compiled kernel's constants, and the shared memory through which its producer feeds its consumers.
#pragma once

#include "kernels/cuda/hopper/launch.hpp"
#include "kernels/cuda/hopper/shared_tile.cuh"

namespace attncheck::kernels::cuda::hopper {

template <class ElementType, Pass kPassValue, int kHeadDimValue, Form kForm, int kWarpgroupsValue,
          int kColumnsValue, int kStagesValue>
struct Config {
  using Element = ElementType;
  static constexpr Pass kPass = kPassValue;
  static constexpr int kHeadDim = kHeadDimValue;
  static constexpr bool kGeneral = kForm == Form::kGeneral;
  static constexpr bool kRagged = kForm == Form::kRagged;

  static constexpr Tiling kTiling{kWarpgroupsValue, kColumnsValue, kStagesValue};
  static constexpr int kWarpgroups = kTiling.warpgroups;
  static constexpr int kRows = kTiling.rows();
  static constexpr int kColumns = kTiling.columns;
  static constexpr int kStages = kTiling.stages;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;
  static constexpr int kBlocks = kTiling.blocks_per_multiprocessor();

  static constexpr bool kRowsAreQueries = rows_are_queries(kPass);
  static constexpr bool kComputesDs = kPass != Pass::kForward && kPass != Pass::kDv;
  static constexpr bool kFused = kPass == Pass::kFused;
  static constexpr bool kComputesDv = kPass == Pass::kDkDv || kPass == Pass::kDv || kFused;
  static constexpr int kResidents = kComputesDs ? 2 : 1;

  // The block's registers, dealt out again once the roles part.
  static constexpr int kProducerRegisters = kRagged ? 56 : (kWarpgroups == 3 ? 32 : 40);
  static constexpr int kConsumerRegisters =
      kRagged ? 224 : (kWarpgroups == 1 ? 216 : (kWarpgroups == 2 ? 232 : 160));
  static_assert(kBlocks * kWarpgroupThreads * (kProducerRegisters + kWarpgroups * kConsumerRegisters) <=
                65536);
};

// Where a tile of rows lies.
struct Item {
  int batch, head, first_row;
};

// Where a consumer's row r lies within the block's tile. Warpgroup 0 is the producer's.
__device__ inline int own_row(int r) {
  return row_of_thread(static_cast<int>(threadIdx.x - kWarpgroupThreads), r);
}

enum StepFlag : unsigned { kFirstOfItem = 1, kLastOfItem = 2, kPartial = 4, kStop = 8 };

// One tile of columns. The producer alone decides what comes next, and says so here.
struct Step {
  Item item;
  int query_head;
  int first_column;
  int kv_len;
  float alibi_slope;  // in the unit of the scores that it meets
  unsigned flags;
};

// What a step of the ragged form adds. Rows count within Q, and columns within the sequence.
struct RaggedStep {
  Span keys;
  int first_used_key;
  int kv_head;
  int shift;  // from a row to its query's position
  int end_row;
};

// Of the fused pass, with a buffer for each consumer warpgroup. A buffer holds a step's dS', and then the
// share of dQ that is made from it.
constexpr int kDqBuffers = 2;

template <class C>
union DqBuffer {
  SharedTile<C::kRows, C::kColumns> ds;
  float4 share[C::kColumns * C::kHeadDim / 4];
};

template <class C, bool = C::kFused>
struct DqBuffers {};

template <class C>
struct DqBuffers<C, true> {
  DqBuffer<C> dq[kDqBuffers];
};

template <class C>
struct Shared : DqBuffers<C> {
  SharedTile<kWarpgroupRows, C::kHeadDim> resident[C::kWarpgroups][C::kResidents];
  SharedTile<C::kColumns, C::kHeadDim> streamed[2][C::kStages];

  // These come and go with streamed operand 0.
  alignas(16) Token tokens[C::kStages][C::kGeneral ? C::kColumns : 1];
  alignas(16) float lse[C::kStages][C::kRowsAreQueries ? 1 : C::kColumns];
  alignas(16) float minus_delta[C::kStages][C::kRowsAreQueries ? 1 : C::kColumns];
  Step steps[C::kStages];
  RaggedStep ragged_steps[C::kStages];

  Barrier resident_full[C::kWarpgroups], resident_empty[C::kWarpgroups];
  Barrier posted[C::kStages];  // of the ragged form's steps
  Barrier full[2][C::kStages], empty[2][C::kStages];

  Step dq_steps[kDqBuffers];
  Barrier ds_full[kDqBuffers], dq_full[kDqBuffers], dq_empty[kDqBuffers];

  // One thread fills a buffer, and each thread that reads it releases it.
  __device__ void init_barriers() {
    for (int warpgroup = 0; warpgroup < C::kWarpgroups; ++warpgroup) {
      resident_full[warpgroup].init(1);
      resident_empty[warpgroup].init(kWarpgroupThreads * (C::kFused ? C::kWarpgroups : 1));
    }
    for (int operand = 0; operand < 2; ++operand) {
      for (int stage = 0; stage < C::kStages; ++stage) {
        full[operand][stage].init(1);
        // In the ragged form, the warps that load K and V read the steps too.
        const int followers = C::kRagged && operand == 0 ? 2 * kWarpSize : 0;
        empty[operand][stage].init(kWarpgroupThreads * C::kWarpgroups + followers);
      }
    }
    for (int stage = 0; C::kRagged && stage < C::kStages; ++stage) posted[stage].init(1);
    for (int buffer = 0; C::kFused && buffer < kDqBuffers; ++buffer) {
      ds_full[buffer].init(kWarpgroupThreads * C::kWarpgroups);
      dq_full[buffer].init(kWarpgroupThreads);
      dq_empty[buffer].init(1);
    }
    publish_shared_memory();
  }
};

// A place in the ring of stages.
template <int kStages>
struct Slot {
  uint32_t count = 0;

  __device__ uint32_t stage() const { return count % kStages; }
  __device__ uint32_t parity() const { return count / kStages % 2; }
  __device__ Slot next() const { return {count + 1}; }
  __device__ Slot previous() const { return {count - 1}; }
};

}  // namespace attncheck::kernels::cuda::hopper
