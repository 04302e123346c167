// A model's attention and RoPE, as its Hugging Face config.json gives them.
#pragma once

#include <filesystem>

#include "fuzz/case/dice.hpp"
#include "fuzz/case/scope.hpp"

namespace attncheck {

struct ModelConfig {
  // One kind of its layers.
  struct Layer {
    Index heads, kv_heads, head_dim, v_head_dim;
    Index window = 0;  // in keys, with the query's own; 0 for none
  };

  std::filesystem::path file;
  std::vector<Layer> layers{};
  bool causal = true;
  Case options{};          // the fields of those features that have a ModelOption
  Index max_position = 0;  // 0 if it does not say

  // Of the channels that a RoPE kernel gets, those that turn; 0 without RoPE.
  Index rope_head_dim = 0, rotary_dim = 0;
  std::vector<Index> thetas{};
};

// `path` is the file or the model's folder. Throws BadInput.
ModelConfig load_model_config(const std::filesystem::path& path);

// "heads=9 kv_heads=3 head_dim=64 causal".
std::string describe(const ModelConfig& model);

// What the model needs and the kernel does not declare, as "the model has a softcap, which ...". Throws
// Unavailable if that leaves no case.
std::vector<std::string> undeclared_needs(const ModelConfig& model, const Declaration& declaration);

// A case of the scope's model, with its lengths within a budget; nothing if the scope does not admit it.
std::optional<Case> draw_configured_case(Dice& dice, const Scope& scope, int attempt);

}  // namespace attncheck
