/* The attncheck plug-in interface: all that a C, C++ or CUDA kernel needs in order to be judged.
 *
 * A plug-in is a shared library that exports attncheck_get_kernel. Structs that start with `size` only ever
 * grow at the end, and zero is every field's default: clear a struct, set `size`, and fill in what you use.
 * A declaration that sets a bit or a field which the attncheck at hand does not know is refused.
 * attncheck_tensor, attncheck_range and attncheck_sizes never change. */
#ifndef ATTNCHECK_PLUGIN_H
#define ATTNCHECK_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ATTNCHECK_ABI_VERSION 1

typedef int32_t attncheck_status;
enum {
  ATTNCHECK_OK = 0,
  ATTNCHECK_UNSUPPORTED = 1, /* skips the case; give the reason in `message` */
  ATTNCHECK_ERROR = 2        /* on a declared case, a finding; give the cause in `message` */
};

/* Element types. Each is one bit, so that they also form sets. */
enum {
  ATTNCHECK_BF16 = 1,
  ATTNCHECK_FP16 = 2,
  ATTNCHECK_FP32 = 4,
  ATTNCHECK_INT32 = 8,
  ATTNCHECK_UINT8 = 16,
  ATTNCHECK_E4M3 = 32, /* without infinities: the largest is 448 */
  ATTNCHECK_E5M2 = 64,
  ATTNCHECK_INT8 = 128,
  ATTNCHECK_INT64 = 256
};

/* A strided view of memory on the kernel's device. A tensor that the call does not use has rank 0. */
typedef struct attncheck_tensor {
  void* data;
  uint32_t dtype;
  int32_t rank;
  int64_t shape[4];
  int64_t stride[4]; /* in elements */
} attncheck_tensor;

/* What surrounds one call. */
typedef struct attncheck_context {
  size_t size;
  void* user;      /* the kernel's own `user` */
  void* stream;    /* a cudaStream_t, never the default one; NULL on the host */
  void* workspace; /* on the kernel's device, 256-byte aligned, and dirty at the start of each pass */
  size_t workspace_bytes;
  char message[512]; /* out: why the status is not ATTNCHECK_OK */
  char path[64];     /* out, optional: the code path that served the call; reports count the cases on each */
} attncheck_context;

/* ---- Attention: the call ---- */

enum { ATTNCHECK_BLOCK_EMPTY = 0, ATTNCHECK_BLOCK_PARTIAL = 1, ATTNCHECK_BLOCK_FULL = 2 };
enum { ATTNCHECK_EXCHANGE_ALL_GATHER = 1, ATTNCHECK_EXCHANGE_RING = 2, ATTNCHECK_EXCHANGE_ULYSSES = 4 };
enum { ATTNCHECK_ORDER_CONTIGUOUS = 1, ATTNCHECK_ORDER_ZIGZAG = 2, ATTNCHECK_ORDER_STRIPED = 4 };
enum { ATTNCHECK_SCALES_TENSOR = 1, ATTNCHECK_SCALES_HEAD = 2, ATTNCHECK_SCALES_TOKEN = 4 };

/* Axes are always in the order given here; the memory order is in the strides.
 *
 * Query i stands at p = q_positions[i] + q_offset and key n at j = kv_positions[n]; without the arrays,
 * at i + q_offset and n. The score is scale * q.k, then softcap * tanh(s / softcap), then plus bias, then
 * minus alibi_slopes[h] * |p - j|. Masks, biases and segment ids are indexed by i and n. */
typedef struct attncheck_attention {
  size_t size;
  attncheck_tensor q;   /* [B, H, Sq, D] */
  attncheck_tensor k;   /* [B, Hkv, Sk, D]; head h reads KV head h / (H / Hkv) */
  attncheck_tensor v;   /* [B, Hkv, Sk, Dv] */
  attncheck_tensor out; /* [B, H, Sq, Dv]; forward writes it, backward reads it */
  attncheck_tensor lse; /* float32 [B, H, Sq], dense; present when it is asked for, and with gradients */

  /* Present, in both passes, when backward is to follow. */
  attncheck_tensor d_out, dq, dk, dv;

  float scale;                       /* any finite number */
  float softcap;                     /* 0: none */
  int32_t causal;                    /* j <= p, or j < prefix */
  int32_t config;                    /* index into the declared `configs` */
  int64_t prefix;                    /* 0: none */
  int64_t window_left, window_right; /* p - left <= j <= p + right; -1 is an open side */
  int64_t q_offset;                  /* 0 for top-left alignment, the global Sk - Sq for bottom-right */

  attncheck_tensor q_segments, kv_segments; /* int32 [B, Sq] and [B, Sk], dense; equal ids see each other */
  attncheck_tensor kv_lens;                 /* int32 [B], dense; j < kv_lens[b] */
  attncheck_tensor alibi_slopes;            /* float32 [H], dense */
  attncheck_tensor mask; /* uint8 [B or 1, H or 1, Sq, Sk], 1 is visible; an axis of size 1 is broadcast */
  attncheck_tensor bias; /* [B or 1, H or 1, Sq, Sk]; may hold -inf, which hides the key */

  /* The tensors are whole, and a kernel that declares `meshes` shards them over this many ranks, padding
   * each shard to the block sizes. In one rank's call `mesh` is 1. */
  int32_t mesh;
  int32_t block_q, block_kv;

  /* One rank's call: its own queries, and all ranks' keys. A padding query is an empty row, and a padding
   * key is hidden and gets zero gradients. Padding holds finite values. */
  int32_t rank, ranks;
  attncheck_tensor q_positions, kv_positions; /* int32 [Sq] and [Sk], dense; -1 is padding; any order */
  int64_t q_valid, kv_valid;                  /* how many queries and keys are not padding; always set */
  /* Optional: uint8 [B or 1, H or 1, ceil(Sq / block_q), ceil(Sk / block_kv)], the class of each block of
   * `mask`. The other conditions still apply inside a full block. */
  attncheck_tensor block_map;

  /* On a mesh: one of the declared `exchanges`, and one of the declared `shard_orders`. */
  uint32_t exchange, shard_order;

  /* A sink is a logit for each query head, neither scaled nor capped, that joins the denominator alone:
   * P[j] = exp(s[j]) / (exp(sink) + sum(exp(s))). A query that sees no key then has O = 0, whatever
   * `empty_rows` says. With Delta = rowsum(dO * O), d_sinks is -sum(P[sink] * Delta) over batch and queries.
   * Both are float32 [H], dense. d_sinks is present, in both passes, when it is asked for. */
  attncheck_tensor sinks, d_sinks;
  int32_t sink_in_lse; /* always set: 1, or 0 with ATTNCHECK_SINK_OUTSIDE_LSE */

  /* P * (dP - Delta), summed over the axes that the bias broadcasts, and 0 at hidden pairs. Dense, with the
   * bias's shape and type; write every element. Present, in both passes, when it is asked for. */
  attncheck_tensor d_bias;

  /* An input: the gradient that flows in through LSE; float32 [B, H, Sq], dense. Delta becomes
   * rowsum(dO * O) - d_lse in every gradient. Without a sink, an empty row ignores it. Present, in both
   * passes, in some of the calls with gradients. */
  attncheck_tensor d_lse;

  /* Ragged batches. Sequence b has q_len(b) queries and kv_len(b) keys, either of which may be 0. They come
   * from q_lens or cu_seqlens_q, and from kv_lens or cu_seqlens_k; without those they are Sq and Sk. Results
   * of other queries are not judged, and d_out is zero there. */
  attncheck_tensor q_lens; /* int32 [B], dense */
  int32_t per_sequence;    /* query i stands at i + kv_len(b) - q_len(b), and q_offset is 0 */
  int32_t sequences;       /* always set: B */
  /* Always set: no sequence is longer. They may be larger than needed. */
  int64_t max_q_len, max_kv_len;

  /* Packed tokens. With cu_seqlens_q, q is [1, H, T, D] in [T, H, D] memory, and so are out, d_out and dq;
   * lse and d_lse are [1, H, T]. Sequence b owns the tokens from cu_seqlens_q[b] up to cu_seqlens_q[b + 1].
   * Spare tokens may follow the last sequence, and T may be 0. cu_seqlens_k does the same for k, v, dk and
   * dv. Both are int32 [B + 1], dense. Masks, biases and segment ids keep their batch axis. */
  attncheck_tensor cu_seqlens_q, cu_seqlens_k;

  /* A paged cache, in the forward pass. k and v are then pools, [P, Hkv, S, D] and [P, Hkv, S, Dv], and
   * kv_lens is present. Key n of sequence b is in slot n % S of page page_table[b][n / S]. Sequences may
   * share pages. Only the pages in use are sure to be memory. */
  attncheck_tensor page_table; /* int32 [B, N], dense */
  /* The same table as lists: sequence b has the pages from kv_indices[kv_indptr[b]] up to kv_indptr[b + 1],
   * and last_page_len[b] keys in the last one, or 0 if it has none. int32 [B + 1], [any] and [B], dense. */
  attncheck_tensor kv_indptr, kv_indices, last_page_len;
  /* int32 [T, k] or [B * Sq, k], dense: all the slots that each query sees, as page * S + slot, in any order;
   * -1 is none, anywhere in a row. It comes with pools, and with nothing else that hides keys. */
  attncheck_tensor key_indices;

  /* The last q_len(b) keys of each sequence, in q's type and form, with Hkv heads. kv_len(b) counts them, but
   * the cache, dense or paged, does not hold them. With ATTNCHECK_APPENDS it has room for them, which the
   * table and the lists include, and the kernel writes them there. Otherwise the lists end before them. */
  attncheck_tensor k_new, v_new;

  /* Quantised tensors, in the forward pass: the real value is the stored one times its scale. float32, with
   * the first three axes of their tensor, of which those that share a scale have size 1. `scales` says which
   * do. */
  attncheck_tensor q_scale, k_scale, v_scale;
  uint32_t scales;
} attncheck_attention;

/* ---- Merging partial results: the call ---- */

/* Two results of attention over disjoint keys give that over all of them:
 *   lse = log(exp(lse_a) + exp(lse_b))        out = exp(lse_a - lse) out_a + exp(lse_b - lse) out_b
 * in the declared base. An empty side has an LSE of -inf, and any finite `out`. Two empty sides give 0 and
 * -inf. */
typedef struct attncheck_merge {
  size_t size;
  attncheck_tensor out_a, out_b, out; /* [1, H, T, D] in [T, H, D] memory */
  attncheck_tensor lse_a, lse_b, lse; /* float32 [1, H, T], dense */
  int32_t config;
} attncheck_merge;

/* ---- RoPE: the call ---- */

enum {
  ATTNCHECK_ROUNDING_ORDERED = 1,
  ATTNCHECK_ROUNDING_SINGLE = 2,
  ATTNCHECK_ROUNDING_ANY = 4,
  ATTNCHECK_ROUNDING_EAGER = 8
};
enum { ATTNCHECK_PAIRING_SPLIT = 1, ATTNCHECK_PAIRING_INTERLEAVED = 2 };

/* With a and b the channels of a pair, r() rounding to x's type, and float32 arithmetic:
 *   ordered: r(r(a cos) - b sin), r(r(b cos) + a sin)        single: r(a cos - b sin), r(b cos + a sin) */
typedef struct attncheck_rope {
  size_t size;
  attncheck_tensor x, out;   /* [B, H, T, D]; when dense, views of [B, T, H * D] memory */
  attncheck_tensor cos, sin; /* [B, H, T, D / 2]; their strides may differ */
  uint32_t rounding, pairing;
  int32_t config;
} attncheck_rope;

/* RoPE as language models call it. Pair c of the first R channels of each head turns as above, and later
 * channels keep their bits. With tables in q's type it may also round as PyTorch does, one step at a time:
 *   eager: r(r(a cos) - r(b sin)), r(r(b cos) + r(a sin))
 * Gradients turn the other way, and may round in any order. */
typedef struct attncheck_rope_qk {
  size_t size;
  attncheck_tensor q, q_out;  /* [B, H, T, D] */
  attncheck_tensor k, k_out;  /* [B, Hkv, T, D], unless q comes alone */
  attncheck_tensor positions; /* int64 [B, T], dense, in any order; without them, token t is at position t */
  /* [1, max_position, R / 2] with positions, and otherwise [B or 1, T, R / 2]. Their strides may differ. */
  attncheck_tensor cos, sin;
  attncheck_tensor dq_out, dk_out, dq, dk; /* present, in both passes, when backward is to follow */
  double theta;       /* 0 with tables; otherwise the angle is position * theta^(-2c / R), in float32 */
  int64_t rotary_dim; /* R; always set */
  uint32_t rounding, pairing;
  int32_t in_place; /* each result is then the same view as the tensor that it is made from */
  int32_t config;
} attncheck_rope_qk;

/* ---- Declarations: only what is declared is generated ---- */

typedef struct attncheck_range {
  int64_t first, last, step; /* inclusive; a step of 0 means 1 */
} attncheck_range;

typedef struct attncheck_sizes {
  const attncheck_range* ranges; /* their union */
  size_t count;                  /* 0: the default named at the field */
} attncheck_sizes;

enum { /* features */
       ATTNCHECK_SCALE = 1 << 0,
       ATTNCHECK_CAUSAL = 1 << 1,
       ATTNCHECK_WINDOW = 1 << 2,
       ATTNCHECK_PREFIX = 1 << 3,
       ATTNCHECK_SEGMENTS = 1 << 4,       /* the same ids for queries and keys, with Sq = Sk */
       ATTNCHECK_CROSS_SEGMENTS = 1 << 5, /* separate ids too */
       ATTNCHECK_KV_LENS = 1 << 6,
       ATTNCHECK_MASK = 1 << 7,
       ATTNCHECK_BIAS = 1 << 8,
       ATTNCHECK_ALIBI = 1 << 9,
       ATTNCHECK_SOFTCAP = 1 << 10,
       ATTNCHECK_GQA = 1 << 11,
       ATTNCHECK_CROSS = 1 << 12, /* Sq != Sk */
       ATTNCHECK_LSE = 1 << 13,
       ATTNCHECK_NAN_IN_MASKED_KEYS = 1 << 14, /* keys that no query sees may hold NaN */
       ATTNCHECK_SINKS = 1 << 15,
       ATTNCHECK_SINK_OUTSIDE_LSE = 1 << 16, /* LSE is over the keys alone, for `backward` too */
       ATTNCHECK_D_SINKS = 1 << 17,          /* not with `sharding` */
       ATTNCHECK_D_BIAS = 1 << 18,           /* not with `sharding` */
       ATTNCHECK_D_LSE = 1 << 19,            /* not with `sharding`; needs LSE, in base e and with the sink */
       ATTNCHECK_SHARED_ROWS = 1 << 20,      /* a mask or a bias may have size 1 on the query axis */
       ATTNCHECK_Q_LENS = 1 << 21,
       ATTNCHECK_KEY_INDICES = 1 << 22,
       ATTNCHECK_NEW_KEYS = 1 << 23,
       ATTNCHECK_APPENDS = 1 << 24,            /* whenever there are new keys */
       ATTNCHECK_V_IN_K = 1 << 25,             /* v is a view of k's first Dv channels, in every call */
       ATTNCHECK_ANY_UNUSED_KEYS = 1 << 26,    /* page tails, free pages and spare tokens may hold NaN */
       ATTNCHECK_ANY_UNUSED_ENTRIES = 1 << 27, /* a table may hold anything past a sequence's pages */
       /* A row has the same bits alone, in any batch, on other pages, and however its prefill is chunked. */
       ATTNCHECK_INVARIANT = 1 << 28,
       /* The forward pass may be captured in a CUDA graph, and replayed on other values, lengths and pages.
        */
       ATTNCHECK_GRAPH = 1 << 29
};

enum { /* roundings beyond the flash model */
       ATTNCHECK_PRECISION_Q_SCALED = 1 << 0,
       ATTNCHECK_PRECISION_K_SCALED = 1 << 1,
       ATTNCHECK_PRECISION_SCORES = 1 << 2,
       ATTNCHECK_PRECISION_DP = 1 << 3,
       ATTNCHECK_PRECISION_PARTIALS = 1 << 4,
       ATTNCHECK_PRECISION_TF32 = 1 << 5,
       ATTNCHECK_PRECISION_DELTA = 1 << 6,
       ATTNCHECK_PRECISION_OUT_PARTIALS = 1 << 7, /* partial sums of O; PARTIALS is those of the gradients */
       ATTNCHECK_PRECISION_DO_SCALED = 1 << 8,
       ATTNCHECK_PRECISION_PRODUCTS = 1 << 9,
       ATTNCHECK_PRECISION_MAX = 1 << 10,
       ATTNCHECK_PRECISION_ROW_SUM = 1 << 11,
       ATTNCHECK_PRECISION_LSE = 1 << 12,
       ATTNCHECK_PRECISION_EXP = 1 << 13,
       ATTNCHECK_PRECISION_INT8_QK = 1 << 14,
       ATTNCHECK_PRECISION_K_CENTRED = 1 << 15,
       ATTNCHECK_PRECISION_FP16_PV = 1 << 16,
       /* These change only calls with quantised tensors. */
       ATTNCHECK_PRECISION_P_FP8 = 1 << 17,
       ATTNCHECK_PRECISION_P_FP8_UNSCALED = 1 << 18,
       ATTNCHECK_PRECISION_FP8_ROW_SUM = 1 << 19,
       ATTNCHECK_PRECISION_Q_FP8 = 1 << 20,
       ATTNCHECK_PRECISION_FP8_SUMS = 1 << 21,
       ATTNCHECK_PRECISION_V_SCALED = 1 << 22
};

enum {                                  /* which views a tensor may be; each level includes those before it */
       ATTNCHECK_STRIDED_NONE = 0,      /* dense, in the declared layout */
       ATTNCHECK_STRIDED_OUTER = 1,     /* the last stride is 1 */
       ATTNCHECK_STRIDED_BROADCAST = 2, /* stride 0 too, for inputs */
       ATTNCHECK_STRIDED_ANY = 3
};

enum { ATTNCHECK_LAYOUT_BHSD = 1, ATTNCHECK_LAYOUT_BSHD = 2 };
/* For packed or paged keys, and for packed queries, bottom-right means per-sequence. */
enum { ATTNCHECK_ALIGN_TOP_LEFT = 1, ATTNCHECK_ALIGN_BOTTOM_RIGHT = 2, ATTNCHECK_ALIGN_PER_SEQUENCE = 4 };
enum { ATTNCHECK_STORAGE_DENSE = 1, ATTNCHECK_STORAGE_PACKED = 2, ATTNCHECK_STORAGE_PAGED = 4 };
enum { ATTNCHECK_EMPTY_ROWS_ZERO = 0, ATTNCHECK_EMPTY_ROWS_MEAN = 1, ATTNCHECK_EMPTY_ROWS_NEVER = 2 };
enum { ATTNCHECK_EMPTY_LSE_ANY = 0, ATTNCHECK_EMPTY_LSE_MINUS_INF = 1, ATTNCHECK_EMPTY_LSE_PLUS_INF = 2 };
enum { ATTNCHECK_LSE_BASE_E = 0, ATTNCHECK_LSE_BASE_2 = 1 };
enum {
  ATTNCHECK_SHARDING_NONE = 0,
  ATTNCHECK_SHARDING_CONTIGUOUS = 1,
  ATTNCHECK_SHARDING_ZIGZAG = 2,
  ATTNCHECK_SHARDING_STRIPED = 3
};

typedef attncheck_status (*attncheck_attention_fn)(const attncheck_attention*, attncheck_context*);
typedef attncheck_status (*attncheck_merge_fn)(const attncheck_merge*, attncheck_context*);
typedef attncheck_status (*attncheck_rope_fn)(const attncheck_rope*, attncheck_context*);
typedef attncheck_status (*attncheck_rope_qk_fn)(const attncheck_rope_qk*, attncheck_context*);

typedef struct attncheck_attention_declaration {
  size_t size;
  attncheck_attention_fn forward;
  attncheck_attention_fn backward; /* optional; gets the kernel's own `out` and `lse` */
  attncheck_attention_fn supports; /* optional; sees shapes, strides and addresses, and reads no element */
  size_t (*workspace_bytes)(const attncheck_attention*, attncheck_context*); /* optional; for both passes */

  uint64_t features;
  uint32_t dtypes;
  uint32_t bias_dtypes;                  /* default: Q's type */
  attncheck_sizes head_dims;             /* default: 1 to 1,024 */
  attncheck_sizes v_head_dims;           /* default: Dv equals D */
  attncheck_sizes q_lengths, kv_lengths; /* default: any */
  attncheck_sizes meshes;                /* default: 1 */

  uint32_t layouts;       /* a set; default: BHSD */
  uint32_t causal_aligns; /* a set; default: top-left. It governs windows and ALiBi too */
  uint32_t strided_q, strided_k, strided_v, strided_d_out, strided_mask, strided_bias;
  uint32_t strided_out; /* the gradients too; each output has strides of its own */
  uint32_t align;       /* bytes that a view's start and row gaps are multiples of; default: the element */

  uint32_t empty_rows, empty_lse, lse_base;
  uint32_t precision;
  uint32_t sharding; /* not NONE: attncheck deals the shards in this order, and each call is one rank's */

  const char* const* compiles_on; /* optional, NULL-terminated: the case fields that cause a compile */
  const char* const* configs;     /* optional, NULL-terminated: names of launch configurations */

  /* For a kernel that shards whole tensors itself; with `sharding`, leave both at 0. */
  uint32_t exchanges;    /* a set of ATTNCHECK_EXCHANGE_; default: all-gather */
  uint32_t shard_orders; /* a set of ATTNCHECK_ORDER_; default: contiguous */

  /* Optional, NULL-terminated: conditions as in --where, such as "q_len<=kv_len". Cases are drawn to meet
   * them. */
  const char* const* where;

  uint32_t q_storages, kv_storages; /* sets of ATTNCHECK_STORAGE_; default: dense. Q is never paged */
  attncheck_sizes page_sizes;       /* default: 16 */
  uint32_t kv_dtypes;               /* a set of E4M3, E5M2, INT8 and ATTNCHECK_KV_SAME, the default */
  uint32_t scales;                  /* a set of ATTNCHECK_SCALES_; default: none, and the scales are 1 */
  uint32_t out_dtype;               /* when `dtypes` holds an FP8 type, and Q has it; default: BF16 */
} attncheck_attention_declaration;

enum { ATTNCHECK_KV_SAME = 1 << 30 }; /* Q's type */

typedef struct attncheck_merge_declaration {
  size_t size;
  attncheck_merge_fn merge;
  attncheck_merge_fn supports; /* optional */

  uint32_t dtypes;
  attncheck_sizes head_dims; /* default: 1 to 1,024 */
  uint32_t lse_base;
  uint32_t empty_lse; /* ATTNCHECK_EMPTY_LSE_PLUS_INF: +inf marks an empty side too, and two may give it */
  uint32_t features;  /* ATTNCHECK_ANY_UNUSED_KEYS: an empty side's `out` may hold NaN */
  uint32_t rounding;  /* ATTNCHECK_ROUNDING_SINGLE, the default, or _ANY if weights or products are rounded */
  uint32_t strided_in, strided_out;
  uint32_t align;

  const char* const* compiles_on;
  const char* const* configs;
  const char* const* where;
} attncheck_merge_declaration;

typedef struct attncheck_rope_declaration {
  size_t size;
  attncheck_rope_fn rope;
  attncheck_rope_fn supports; /* optional */

  uint32_t dtypes;
  uint32_t table_dtypes;     /* default: x's type */
  attncheck_sizes head_dims; /* default: even, 2 to 1,024 */
  uint32_t roundings;        /* a set; default: ordered */
  uint32_t pairings;         /* a set; default: split */
  uint32_t strided_x, strided_tables, strided_out;
  uint32_t align;

  const char* const* compiles_on;
  const char* const* configs;
  const char* const* where;
} attncheck_rope_declaration;

enum { /* the forms of a call. Of each two, a kernel takes either or both; with neither, the first */
       ATTNCHECK_ROPE_Q_AND_K = 1 << 0,
       ATTNCHECK_ROPE_Q_ALONE = 1 << 1,
       ATTNCHECK_ROPE_COUNTED = 1 << 2,
       ATTNCHECK_ROPE_POSITIONS = 1 << 3,
       ATTNCHECK_ROPE_TABLES = 1 << 4,
       ATTNCHECK_ROPE_THETA = 1 << 5,
       ATTNCHECK_ROPE_OUT_OF_PLACE = 1 << 6,
       ATTNCHECK_ROPE_IN_PLACE = 1 << 7,
       ATTNCHECK_ROPE_PARTIAL = 1 << 8 /* R may be less than D */
};

typedef struct attncheck_rope_qk_declaration {
  size_t size;
  attncheck_rope_qk_fn forward;
  attncheck_rope_qk_fn backward; /* optional */
  attncheck_rope_qk_fn supports; /* optional */

  uint32_t forms;
  uint32_t dtypes;
  uint32_t table_dtypes;     /* default: q's type */
  attncheck_sizes head_dims; /* default: even, 2 to 1,024 */
  uint32_t layouts;          /* a set; default: BHSD */
  uint32_t roundings;        /* a set; default: any */
  uint32_t pairings;         /* a set; default: split */
  /* With both of the first two, q and k may also be slices of one QKV tensor. */
  uint32_t strided_q, strided_k, strided_tables, strided_d_out, strided_out;
  uint32_t align;

  const char* const* compiles_on;
  const char* const* configs;
  const char* const* where;
} attncheck_rope_qk_declaration;

enum { ATTNCHECK_DEVICE_HOST = 0, ATTNCHECK_DEVICE_CUDA = 1 };

enum {                              /* flags */
       ATTNCHECK_DETERMINISTIC = 1, /* the same call gives the same bits */
       ATTNCHECK_ZEROED_OUTPUTS = 2 /* outputs must start at zero; otherwise they start poisoned */
};

typedef struct attncheck_kernel {
  size_t size;
  uint32_t abi_version; /* ATTNCHECK_ABI_VERSION */
  uint32_t device;
  uint32_t flags;
  const char* name;
  const char* description; /* optional, one line */
  void* user;
  /* Optional: called once in each process, with the device ready. Any status but OK refuses this machine. */
  attncheck_status (*open)(attncheck_context*);
  const attncheck_attention_declaration* attention; /* at least one of these */
  const attncheck_rope_declaration* rope;
  const attncheck_merge_declaration* merge;
  const attncheck_rope_qk_declaration* rope_qk;
} attncheck_kernel;

#if defined(__GNUC__)
#define ATTNCHECK_EXPORT __attribute__((visibility("default")))
#else
#define ATTNCHECK_EXPORT
#endif

/* The library's kernels, from index 0; NULL past the last. It must not touch the GPU.
 * `attncheck gate lib.so` judges the first, and `lib.so:NAME` another. */
ATTNCHECK_EXPORT const attncheck_kernel* attncheck_get_kernel(uint32_t index);

#ifdef __cplusplus
}
#endif

#endif
