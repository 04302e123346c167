/* A whole plug-in: float32 attention on the CPU, with a scale and a causal mask.
 *
 *   cc -O2 -shared -fPIC -I kernels/include examples/naive_attention.c -o naive.so -lm
 *   build/attncheck gate ./naive.so */
#include <attncheck/plugin.h>
#include <math.h>

static float* row(const attncheck_tensor* t, int64_t b, int64_t h, int64_t i) {
  return (float*)t->data + b * t->stride[0] + h * t->stride[1] + i * t->stride[2];
}

static void attend(const attncheck_attention* a, int64_t b, int64_t h, int64_t i) {
  const int64_t dim = a->q.shape[3];
  const int64_t keys = a->causal ? i + 1 : a->k.shape[2];
  const float* q = row(&a->q, b, h, i);
  float* out = row(&a->out, b, h, i);
  float max = -INFINITY, sum = 0;
  for (int64_t c = 0; c < dim; ++c) out[c] = 0;
  for (int64_t j = 0; j < keys; ++j) {
    const float *k = row(&a->k, b, h, j), *v = row(&a->v, b, h, j);
    float score = 0;
    for (int64_t c = 0; c < dim; ++c) score += q[c] * k[c];
    score *= a->scale;
    const float new_max = fmaxf(max, score);
    const float shrink = expf(max - new_max), weight = expf(score - new_max);
    for (int64_t c = 0; c < dim; ++c) out[c] = out[c] * shrink + weight * v[c];
    sum = sum * shrink + weight;
    max = new_max;
  }
  for (int64_t c = 0; c < dim; ++c) out[c] /= sum;
}

static attncheck_status forward(const attncheck_attention* a, attncheck_context* context) {
  (void)context;
  for (int64_t b = 0; b < a->q.shape[0]; ++b) {
    for (int64_t h = 0; h < a->q.shape[1]; ++h) {
      for (int64_t i = 0; i < a->q.shape[2]; ++i) attend(a, b, h, i);
    }
  }
  return ATTNCHECK_OK;
}

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  static const attncheck_attention_declaration attention = {
      .size = sizeof attention,
      .forward = forward,
      .features = ATTNCHECK_SCALE | ATTNCHECK_CAUSAL,
      .dtypes = ATTNCHECK_FP32,
  };
  static const attncheck_kernel kernel = {
      .size = sizeof kernel,
      .abi_version = ATTNCHECK_ABI_VERSION,
      .name = "naive",
      .attention = &attention,
  };
  return index == 0 ? &kernel : NULL;
}
