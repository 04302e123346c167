// Wrong assumptions about strides, alignment and the types of side tensors.
#include <algorithm>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

void borrow_strides(attncheck_tensor& to, const attncheck_tensor& from) {
  if (std::ranges::equal(to.shape, from.shape)) std::ranges::copy(from.stride, to.stride);
}

struct ChannelStrideIgnored : Launcher {
  Call arguments(Call call) const override {
    call.q.stride[3] = 1;
    return call;
  }
};

struct VWithKStrides : Launcher {
  Call arguments(Call call) const override {
    borrow_strides(call.v, call.k);
    return call;
  }
};

struct DoWithOutStrides : Launcher {
  Call arguments(Call call) const override {
    borrow_strides(call.d_out, call.out);
    return call;
  }
};

struct DvWithDkStrides : Launcher {
  Call arguments(Call call) const override {
    borrow_strides(call.dv, call.dk);
    return call;
  }
};

struct DkAssumedDense : Launcher {
  Call arguments(Call call) const override {
    attncheck_tensor& dk = call.dk;
    dk.stride[3] = 1;
    for (int axis = 2; axis >= 0; --axis) dk.stride[axis] = dk.stride[axis + 1] * dk.shape[axis + 1];
    return call;
  }
};

struct ZeroStrideIsUnset : Launcher {
  Call arguments(Call call) const override {
    for (attncheck_tensor* tensor : {&call.k, &call.v}) {
      if (tensor->stride[1] == 0) tensor->stride[1] = tensor->shape[2] * tensor->stride[2];
    }
    return call;
  }
};

struct BiasRowsAssumedDense : Launcher {
  Call arguments(Call call) const override {
    call.bias.stride[2] = call.bias.shape[3] * call.bias.stride[3];
    return call;
  }
};

struct MaskBroadcastTogether : Launcher {
  Call arguments(Call call) const override {
    if (call.mask.shape[1] == 1) call.mask.shape[0] = 1;
    return call;
  }
};

struct SegmentsShareStride : Launcher {
  Call arguments(Call call) const override {
    call.kv_segments.stride[0] = call.q_segments.stride[0];
    return call;
  }
};

// A vector load ignores the low bits of its address.
struct VectorLoadsAssumeAlignment : Flash {
  void load_row(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i,
                std::span<float> row) const override {
    attncheck_tensor view = tensor;
    const bool vectorised = tensor.stride[3] == 1 && row.size() % 8 == 0;
    if (vectorised)
      view.data = static_cast<char*>(tensor.data) - reinterpret_cast<uintptr_t>(tensor.data) % 16;
    Flash::load_row(view, b, h, i, row);
  }
};

struct RowStrideInVectors : Flash {
  int64_t row_offset(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i) const override {
    const bool vectorised = tensor.stride[3] == 1 && tensor.shape[3] % 8 == 0;
    return row_start(tensor, b, h, 0) + i * (vectorised ? tensor.stride[2] / 8 * 8 : tensor.stride[2]);
  }
};

struct BiasReadAsQType : Launcher {
  Call arguments(Call call) const override {
    call.bias.dtype = call.q.dtype;
    return call;
  }
};

struct BiasNarrowed : Flash {
  float bias(const Query& query, int64_t n) const override {
    return rounded(query.call.q.dtype, Flash::bias(query, n));
  }
};

struct SlopesNarrowed : Flash {
  float alibi(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    return rounded(call.q.dtype, load_element(call.alibi_slopes, query.h)) *
           static_cast<float>(std::abs(query.position - key_position(call, n)));
  }
};

// That is right for [B, H], [1, H] and [1, 1].
struct BiasPlaneByModulo : Flash {
  float bias(const Query& query, int64_t n) const override {
    const int64_t* shape = query.call.bias.shape;
    const int64_t plane = (query.b * query.call.q.shape[1] + query.h) % (shape[0] * shape[1]);
    return Flash::bias({query.call, plane / shape[1], plane % shape[1], query.i}, n);
  }
};

// The launcher asks whether V has gaps, and not in which order its axes lie.
struct GaplessValuesTakenAsBhsd : Launcher {
  Call arguments(Call call) const override {
    attncheck_tensor& v = call.v;
    const bool is_bshd =
        v.stride[3] == 1 && v.stride[1] == v.shape[3] && v.stride[2] == v.shape[1] * v.shape[3];
    if (is_bshd) {
      v.stride[1] = v.shape[2] * v.shape[3];
      v.stride[2] = v.shape[3];
    }
    return call;
  }
};

struct LseBatchStrideFromKvHeads : Launcher {
  Call arguments(Call call) const override {
    if (present(call.lse)) call.lse.stride[0] = call.k.shape[1] * call.q.shape[2];
    return call;
  }
};

}  // namespace

void add_stride_faults(Catalogue& catalogue) {
  catalogue.add(
      cpu_listing<ChannelStrideIgnored>("channel-stride-ignored", "Q's channels are assumed to be adjacent"));
  catalogue.add(cpu_listing<VWithKStrides>("v-with-k-strides",
                                           "V is read with K's strides when their shapes are equal"));
  catalogue.add(cpu_listing<DoWithOutStrides>("do-with-out-strides", "dO is read with O's strides"));
  catalogue.add(cpu_listing<DvWithDkStrides>("dv-with-dk-strides",
                                             "dV is written with dK's strides when their shapes are equal"));
  catalogue.add(
      cpu_listing<DkAssumedDense>("dk-assumed-dense", "dK is written as dense BHSD, whatever its strides"));
  catalogue.add(cpu_listing<ZeroStrideIsUnset>("zero-stride-is-unset",
                                               "a head stride of 0 in K or V is replaced by the dense one"));
  catalogue.add(cpu_listing<BiasRowsAssumedDense>("bias-rows-assumed-dense",
                                                  "the rows of the bias are assumed to follow each other"));
  catalogue.add(cpu_listing<MaskBroadcastTogether>(
      "mask-broadcast-together",
      "a mask that is shared by the heads is taken to be shared by the batch too"));
  catalogue.add(cpu_listing<SegmentsShareStride>(
      "segments-share-stride", "the keys' segment ids are read with the queries' batch stride"));
  catalogue.add(cpu_listing<VectorLoadsAssumeAlignment>(
      "misaligned-vector-loads",
      "vector loads assume that a tensor starts on 16 bytes (after pytorch issue 183484)"));
  catalogue.add(cpu_listing<RowStrideInVectors>(
      "row-stride-in-vectors", "the row stride is counted in vectors of 8, and loses its remainder"));
  catalogue.add(cpu_listing<BiasReadAsQType>(
      "bias-read-as-q-type", "the bias is read as if it had Q's type (after pytorch PR 191612)"));
  catalogue.add(
      cpu_listing<BiasNarrowed>("bias-narrowed", "the bias is converted to Q's type before it is added"));
  catalogue.add(cpu_listing<SlopesNarrowed>("slopes-narrowed", "the ALiBi slopes are converted to Q's type"));
  catalogue.add(
      cpu_listing<BiasPlaneByModulo>("bias-plane-by-modulo",
                                     "the bias is indexed by (b * H + h) modulo its number of planes, which "
                                     "takes another batch row's when only the heads share it"));
  catalogue.add(cpu_listing<GaplessValuesTakenAsBhsd>(
      "gapless-v-taken-as-bhsd",
      "a V in BSHD without gaps passes for contiguous and is read as BHSD, which mixes its heads and keys"));
  catalogue.add(cpu_listing<ForwardOnly<LseBatchStrideFromKvHeads>>(
      "lse-batch-stride-from-kv-heads",
      "with GQA and several batch rows, the forward pass stores LSE's batch rows Hkv heads apart, and not H, "
      "so they overlap and the tensor's end is not written"));
}

}  // namespace attncheck::kernels
