#include "kernels/common/publish.hpp"

#include <algorithm>
#include <utility>

namespace attncheck::kernels {
namespace {

constexpr uint32_t kFloatTypes = ATTNCHECK_BF16 | ATTNCHECK_FP16 | ATTNCHECK_FP32;
constexpr attncheck_range kHeadDims{1, 1024, 1};
constexpr attncheck_range kMeshes{1, 64, 1};

const Listing& listing_of(const attncheck_context* context) {
  return *static_cast<const Listing*>(context->user);
}

template <class Body>
attncheck_status status_of(attncheck_context* context, const Body& body) {
  try {
    body();
    return ATTNCHECK_OK;
  } catch (const std::exception& failure) {
    std::snprintf(context->message, sizeof context->message, "%s", failure.what());
    return dynamic_cast<const Unsupported*>(&failure) != nullptr ? ATTNCHECK_UNSUPPORTED : ATTNCHECK_ERROR;
  }
}

void throw_if_refused(const std::string& refusal) {
  if (!refusal.empty()) throw Unsupported(refusal);
}

void require_matching_tables(const attncheck_rope& call) {
  const int64_t* x = call.x.shape;
  const int64_t wanted[4] = {x[0], x[1], x[2], x[3] / 2};
  if (x[3] % 2 != 0 || !std::equal(wanted, wanted + 4, call.cos.shape) ||
      !std::equal(wanted, wanted + 4, call.sin.shape) || call.cos.dtype != call.sin.dtype) {
    throw std::invalid_argument("cos and sin must both be [B, H, T, D / 2] of one type, with D even");
  }
}

void bind(attncheck_attention_declaration& declaration, bool backward) {
  declaration.supports = [](const attncheck_attention* call, attncheck_context* context) {
    return status_of(context, [&] { throw_if_refused(listing_of(context).attention->refusal(*call)); });
  };
  declaration.workspace_bytes = [](const attncheck_attention* call, attncheck_context* context) {
    return listing_of(context).attention->workspace_bytes(*call);
  };
  declaration.forward = [](const attncheck_attention* call, attncheck_context* context) {
    return status_of(context, [&] { listing_of(context).attention->forward(*call, *context); });
  };
  if (!backward) return;
  declaration.backward = [](const attncheck_attention* call, attncheck_context* context) {
    return status_of(context, [&] { listing_of(context).attention->backward(*call, *context); });
  };
}

void bind(attncheck_rope_declaration& declaration) {
  declaration.supports = [](const attncheck_rope* call, attncheck_context* context) {
    return status_of(context, [&] { throw_if_refused(listing_of(context).rope->refusal(*call)); });
  };
  declaration.rope = [](const attncheck_rope* call, attncheck_context* context) {
    return status_of(context, [&] {
      require_matching_tables(*call);
      listing_of(context).rope->apply(*call, *context);
    });
  };
}

void bind(attncheck_rope_qk_declaration& declaration) {
  declaration.forward = [](const attncheck_rope_qk* call, attncheck_context* context) {
    return status_of(context, [&] { listing_of(context).rope_qk->forward(*call, *context); });
  };
  declaration.backward = [](const attncheck_rope_qk* call, attncheck_context* context) {
    return status_of(context, [&] { listing_of(context).rope_qk->backward(*call, *context); });
  };
}

void bind(attncheck_merge_declaration& declaration) {
  declaration.merge = [](const attncheck_merge* call, attncheck_context* context) {
    return status_of(context, [&] { listing_of(context).merge->merge(*call, *context); });
  };
}

}  // namespace

attncheck_attention_declaration full_attention_declaration() {
  attncheck_attention_declaration all{};
  all.size = sizeof all;
  all.features = ATTNCHECK_SCALE | ATTNCHECK_CAUSAL | ATTNCHECK_WINDOW | ATTNCHECK_PREFIX |
                 ATTNCHECK_SEGMENTS | ATTNCHECK_CROSS_SEGMENTS | ATTNCHECK_KV_LENS | ATTNCHECK_MASK |
                 ATTNCHECK_BIAS | ATTNCHECK_ALIBI | ATTNCHECK_SOFTCAP | ATTNCHECK_GQA | ATTNCHECK_CROSS |
                 ATTNCHECK_LSE;
  all.dtypes = all.bias_dtypes = kFloatTypes;
  all.head_dims = all.v_head_dims = {&kHeadDims, 1};
  all.meshes = {&kMeshes, 1};
  all.exchanges = ATTNCHECK_EXCHANGE_ALL_GATHER | ATTNCHECK_EXCHANGE_RING | ATTNCHECK_EXCHANGE_ULYSSES;
  all.shard_orders = ATTNCHECK_ORDER_CONTIGUOUS | ATTNCHECK_ORDER_ZIGZAG | ATTNCHECK_ORDER_STRIPED;
  all.layouts = ATTNCHECK_LAYOUT_BHSD | ATTNCHECK_LAYOUT_BSHD;
  all.causal_aligns = ATTNCHECK_ALIGN_TOP_LEFT | ATTNCHECK_ALIGN_BOTTOM_RIGHT;
  all.strided_q = all.strided_k = all.strided_v = all.strided_d_out = ATTNCHECK_STRIDED_ANY;
  all.strided_mask = all.strided_bias = all.strided_out = ATTNCHECK_STRIDED_ANY;
  all.empty_lse = ATTNCHECK_EMPTY_LSE_MINUS_INF;
  return all;
}

attncheck_rope_declaration full_rope_declaration() {
  attncheck_rope_declaration all{};
  all.size = sizeof all;
  all.dtypes = all.table_dtypes = kFloatTypes;
  all.roundings = ATTNCHECK_ROUNDING_ORDERED | ATTNCHECK_ROUNDING_SINGLE;
  all.pairings = ATTNCHECK_PAIRING_SPLIT | ATTNCHECK_PAIRING_INTERLEAVED;
  all.strided_x = all.strided_tables = all.strided_out = ATTNCHECK_STRIDED_ANY;
  return all;
}

void Catalogue::add(Listing listing) {
  auto& [own, kernel] = entries_.emplace_back(Entry{std::move(listing), {}});
  kernel.size = sizeof kernel;
  kernel.abi_version = ATTNCHECK_ABI_VERSION;
  kernel.device = own.device;
  kernel.flags = own.flags;
  kernel.name = own.name;
  kernel.description = own.description;
  kernel.user = &own;
  if (own.require_machine != nullptr) {
    kernel.open = [](attncheck_context* context) {
      return status_of(context, listing_of(context).require_machine);
    };
  }
  if (own.attention) {
    bind(own.attention_declaration, own.backward);
    kernel.attention = &own.attention_declaration;
  }
  if (own.rope) {
    bind(own.rope_declaration);
    kernel.rope = &own.rope_declaration;
  }
  if (own.rope_qk) {
    bind(own.rope_qk_declaration);
    kernel.rope_qk = &own.rope_qk_declaration;
  }
  if (own.merge) {
    bind(own.merge_declaration);
    kernel.merge = &own.merge_declaration;
  }
}

const attncheck_kernel* Catalogue::at(uint32_t index) const {
  return index < entries_.size() ? &entries_[index].kernel : nullptr;
}

}  // namespace attncheck::kernels
