// The attention shapes of models in use.
#pragma once

#include <array>
#include <string_view>

#include "reference/tensor.hpp"

namespace attncheck {

struct ModelShape {
  std::string_view name;
  Index heads, kv_heads, head_dim;
  Index v_head_dim = head_dim;
  Index window = 0;  // in keys, with the query's own; 0 for none
  double softcap = 0;
  Index tokens = 0;  // of one image, clip or recording. Such a model is not causal
};

// Models that share a shape are listed once. The first get the longest sequences.
inline constexpr auto kModelShapes = std::to_array<ModelShape>({
    {"Llama 3 8B, Mistral 7B", 32, 8, 128, 128, 4096},
    {"GPT-OSS", 64, 8, 64, 64, 128},
    {"Qwen2.5 7B", 28, 4, 128},
    {"GPT-2", 12, 12, 64},
    {"Gemma 3 4B", 8, 4, 256, 256, 1024},
    {"Llama 3 70B", 64, 8, 128},
    {"SmolLM2 135M", 9, 3, 64},
    {"Llama 2 7B", 32, 32, 128},
    {"Phi-3 mini", 32, 32, 96, 96, 2047},
    {"StarCoder", 48, 1, 128},
    {"Qwen2.5 0.5B", 14, 2, 64},
    {"Llama 3.2 3B", 24, 8, 128},
    {"DeepSeek-V3", 128, 128, 192, 128},
    {"Qwen3 30B-A3B", 32, 4, 128},
    {"Falcon 7B", 71, 1, 64},
    {"Llama 4, Qwen2.5 32B", 40, 8, 128},
    {"Gemma 2 9B", 16, 8, 256, 256, 4096, 50},
    {"Qwen3 1.7B", 16, 8, 128},
    {"Llama 3.2 1B", 32, 8, 64},
    {"GLM-4 9B", 32, 2, 128},
    {"Phi-2", 32, 32, 80},
    {"Qwen2.5 1.5B", 12, 2, 128},
    {"DeepSeek-V3, absorbed", 128, 1, 576, 512},
    {"Qwen3 235B-A22B", 64, 4, 128},
    {"StarCoder, on one of two GPUs", 24, 1, 128},
    {"Gemma 2B", 8, 1, 256},
    {"MiniMax-M2", 48, 8, 128},
    {"StarCoder2 3B", 24, 2, 128, 128, 4096},
    {"MiMo-V2-Flash", 64, 4, 192, 128, 128},
    {"GLM-4.5", 96, 8, 128},
    {"Gemma 3 27B", 32, 16, 128, 128, 1024},
    {"Qwen3-Next", 16, 2, 256},
    {"Seed-OSS", 80, 8, 128},
    {"MiniCPM3", 40, 40, 96, 64},
    {"StarCoder2 7B", 36, 4, 128, 128, 4096},
    {"Llama 3.1 405B", 128, 8, 128},
    {"StarCoderBase 7B", 32, 1, 128},
    {.name = "ViT-B/16", .heads = 12, .kv_heads = 12, .head_dim = 64, .tokens = 197},
    {.name = "CLIP ViT-L/14", .heads = 16, .kv_heads = 16, .head_dim = 64, .tokens = 577},
    {.name = "SigLIP so400m", .heads = 16, .kv_heads = 16, .head_dim = 72, .tokens = 729},
    {.name = "Qwen2.5-VL's encoder", .heads = 16, .kv_heads = 16, .head_dim = 80, .tokens = 1024},
    {.name = "Hunyuan-DiT", .heads = 16, .kv_heads = 16, .head_dim = 88, .tokens = 4096},
    {.name = "Whisper large", .heads = 20, .kv_heads = 20, .head_dim = 64, .tokens = 1500},
    {.name = "Stable Diffusion 1.5", .heads = 8, .kv_heads = 8, .head_dim = 40, .tokens = 4096},
    {.name = "FLUX.1, HunyuanVideo", .heads = 24, .kv_heads = 24, .head_dim = 128, .tokens = 4608},
    {.name = "CogVideoX 2B", .heads = 30, .kv_heads = 30, .head_dim = 64, .tokens = 17776},
    {.name = "Wan 14B", .heads = 40, .kv_heads = 40, .head_dim = 128, .tokens = 32760},
});

// Query heads to a KV head. Tensor parallelism divides those of the models with one KV head.
inline constexpr std::array<Index, 7> kSmallGroups{4, 8, 2, 7, 3, 6, 5};
inline constexpr std::array<Index, 13> kLargeGroups{16, 24, 12, 71, 9, 48, 10, 32, 20, 64, 29, 22, 128};

}  // namespace attncheck
