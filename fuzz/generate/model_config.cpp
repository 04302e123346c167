#include "fuzz/generate/model_config.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <regex>
#include <set>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/json_text.hpp"
#include "reference/bad_input.hpp"

namespace attncheck {
namespace {

using Keys = ModelKeys::Names;

constexpr size_t kLargestConfig = size_t{16} << 20, kMostKindsOfLayers = 256;
constexpr Keys kHeadKeys{"num_attention_heads",     "n_head",         "n_heads", "num_heads",
                         "decoder_attention_heads", "attention_heads"};

// A nested config is saved without the values that are its class's defaults.
const Json& class_defaults() {
  static const Json table = Json::parse(R"({
    "llama": {"hidden_size": 4096, "num_attention_heads": 32},
    "mistral": {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 1e6},
    "qwen2": {"hidden_size": 4096, "num_attention_heads": 32, "use_sliding_window": false},
    "qwen3": {"hidden_size": 4096, "num_attention_heads": 32, "head_dim": 128, "use_sliding_window": false},
    "gemma": {"num_attention_heads": 16, "head_dim": 256},
    "gemma2": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
               "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50, "sliding_window_pattern": 2},
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
                    "query_pre_attn_scalar": 256, "sliding_window_pattern": 6, "rope_theta": 1e6,
                    "rope_local_base_freq": 1e4},
    "gpt_oss": {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
                "rope_theta": 150000},
    "llama4_text": {"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e5},
    "cohere2": {"hidden_size": 8192, "num_attention_heads": 64, "sliding_window": 4096},
    "phi": {"hidden_size": 2048, "num_attention_heads": 32, "partial_rotary_factor": 0.5},
    "phi3": {"hidden_size": 3072, "num_attention_heads": 32},
    "glm4": {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "partial_rotary_factor": 0.5},
    "gpt_neox": {"hidden_size": 6144, "num_attention_heads": 64, "rotary_pct": 0.25},
    "falcon": {"hidden_size": 4544, "num_attention_heads": 71, "multi_query": true},
    "gpt_bigcode": {"multi_query": true}
  })");
  return table;
}

// These have RoPE even where their configs do not mention it.
constexpr Keys kTypesWithRope{"llama",   "mistral", "mixtral", "qwen2", "qwen3",    "gemma",  "gemma2",
                              "cohere2", "phi",     "phi3",    "glm4",  "gpt_neox", "falcon", "chatglm"};

// Python writes these words, which JSON lacks, for limits that do not concern attention.
std::string without_infinities(const std::string& text) {
  static const std::regex word(R"(([:,\[]\s{0,64})(-?Infinity|NaN)(?=\s{0,64}[,\]}]))");
  const bool has_any = text.find("Infinity") != std::string::npos || text.find("NaN") != std::string::npos;
  return has_any ? std::regex_replace(text, word, "$1null") : text;
}

const Json* text_part_of(const Json& config) {
  for (const char* key : {"text_config", "llm_config", "language_config", "thinker_config", "decoder"}) {
    if (config.contains(key) && config[key].is_object() && !config[key].empty())
      return text_part_of(config[key]);
  }
  return &config;
}

class ConfigReader final : public ModelKeys {
 public:
  explicit ConfigReader(const Json& whole) : whole_(whole), config_(*text_part_of(whole)) {
    if (config_.contains("model_type") && config_["model_type"].is_string()) type_ = config_["model_type"];
    // MPT's and DBRX's.
    if (config_.contains("attn_config") && config_["attn_config"].is_object())
      config_.update(Json(config_["attn_config"]));
    const Json defaults = class_defaults().value(type_, Json::object());
    // Beside heads of its own, a config without KV heads has as many of those.
    const bool is_sparse = text_part_of(whole) != &whole || find(kHeadKeys) == nullptr;
    for (const auto& [key, value] : defaults.items()) {
      if (!config_.contains(key) && (is_sparse || key != "num_key_value_heads")) config_[key] = value;
    }
  }

  void read(ModelConfig& model) const {
    model.causal = !is_encoder();
    bool may_have_rope = true;
    for (const Feature* feature : features()) {
      const std::optional<ModelOption> option = feature->model_option();
      if (!option) continue;
      option->read(*this, model.options);
      if (option->replaces_rope && feature->is_used(model.options)) may_have_rope = false;
    }
    model.max_position =
        count({"max_position_embeddings", "n_positions", "max_seq_len", "seq_length"}).value_or(0);
    read_layers(model);
    read_unusual_layers(model);
    if (may_have_rope) read_rope(model);
  }

 private:
  const Json* find(Keys keys, const char** found = nullptr) const {
    for (const char* key : keys) {
      if (!config_.contains(key) || config_[key].is_null()) continue;
      if (found != nullptr) *found = key;
      return &config_[key];
    }
    return nullptr;
  }

  bool is_one_of(Keys types) const override { return std::ranges::count(types, type_) > 0; }

  bool is_true(const char* key) const override { return config_.contains(key) && config_[key] == true; }

  std::optional<double> positive(Keys keys) const override {
    const char* key = nullptr;
    const Json* const value = find(keys, &key);
    if (value == nullptr || *value == 0 || *value == false) return std::nullopt;
    if (!value->is_number() || *value < 0 || *value > 1e30)
      throw BadInput(fmt::format("{} must be a number above 0, not {:.40}", key, json_text(*value)));
    return value->get<double>();
  }

  std::optional<Index> count(Keys keys, Index most = INT32_MAX) const {
    const char* key = nullptr;
    const Json* const value = find(keys, &key);
    if (value == nullptr) return std::nullopt;
    const double number = value->is_number() ? value->get<double>() : 0;
    if (number < 1 || number > static_cast<double>(most) || number != std::floor(number))
      throw BadInput(
          fmt::format("{} must be a whole number from 1 to {}, not {:.40}", key, most, json_text(*value)));
    return static_cast<Index>(number);
  }

  bool is_encoder() const {
    if (is_true("is_decoder")) return false;
    const std::string classes = whole_.contains("architectures") ? json_text(whole_["architectures"]) : "";
    // Beside a vision model, that is only how the text model reads its prompt.
    return (is_true("use_bidirectional_attention") && !whole_.contains("vision_config")) ||
           type_.find("bert") != std::string::npos || type_ == "vit" ||
           classes.find("ForMaskedLM") != std::string::npos;
  }

  Index kv_heads(Index heads) const {
    const bool has_one = is_true("multi_query") && !is_true("new_decoder_architecture");
    if (has_one) return 1;
    if (is_true("multi_query_attention")) return count({"multi_query_group_num"}).value_or(1);
    return count({"num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "kv_n_heads"})
        .value_or(heads);
  }

  Index head_dim(Index heads) const {
    // In such a model, head_dim is the rotated part alone.
    if (const auto plain = count({"qk_nope_head_dim"}))
      return *plain + count({"qk_rope_head_dim"}).value_or(0);
    if (const auto own = count({"head_dim", "d_kv", "kv_channels", "attention_head_dim"})) return *own;
    const std::optional<Index> width = count({"hidden_size", "n_embd", "d_model", "n_embed", "dim"});
    if (!width) throw BadInput("it gives neither head_dim nor hidden_size");
    if (*width % heads != 0)
      throw BadInput(
          fmt::format("it gives no head_dim, and {} heads do not divide a hidden_size of {}", heads, *width));
    return *width / heads;
  }

  Index window() const {
    if (config_.contains("use_sliding_window") && config_["use_sliding_window"] == false) return 0;
    const Json* const kinds = find({"layer_types"});
    if (kinds != nullptr && kinds->is_array() && json_text(*kinds).find("sliding") == std::string::npos)
      return 0;
    // ModernBERT's counts both sides.
    if (const auto both = count({"local_attention"})) return *both / 2 + 1;
    const Json* const width = find({"sliding_window", "sliding_window_size"});
    return width == nullptr || (width->is_number() && *width <= 0) || *width == false
               ? 0
               : count({"sliding_window", "sliding_window_size"}).value_or(0);
  }

  void read_layers(ModelConfig& model) const {
    const std::optional<Index> heads = count(kHeadKeys, 1 << 12);
    if (!heads) throw BadInput("it gives no num_attention_heads, at its top or in a text_config");
    ModelConfig::Layer layer{*heads, kv_heads(*heads), head_dim(*heads), 0, window()};
    layer.v_head_dim = count({"v_head_dim"}).value_or(layer.head_dim);
    // Every model with a window also serves contexts that are shorter than it.
    ModelConfig::Layer global = layer;
    global.window = 0;
    global.kv_heads = count({"num_global_key_value_heads"}).value_or(layer.kv_heads);
    if (const auto own = count({"global_head_dim"})) global.head_dim = global.v_head_dim = *own;
    layer.kv_heads = count({"swa_num_key_value_heads"}).value_or(layer.kv_heads);
    model.layers = layer.window > 0 ? std::vector{layer, global} : std::vector{global};
    for (const ModelConfig::Layer& one : model.layers) {
      if (one.heads % one.kv_heads != 0)
        throw BadInput(
            fmt::format("its {} heads are no multiple of its {} KV heads", one.heads, one.kv_heads));
      if (std::max(one.head_dim, one.v_head_dim) > kMaxHeadDim)
        throw BadInput(fmt::format("its head dim is larger than {}", kMaxHeadDim));
    }
  }

  // per_layer_config has what differs, by the layer's number.
  void read_unusual_layers(ModelConfig& model) const {
    const Json *const changes = find({"per_layer_config"}), *const kinds = find({"layer_types"});
    if (changes == nullptr || !changes->is_object()) return;
    std::set<std::pair<std::string, bool>> seen;
    for (const auto& [number, change] : changes->items()) {
      const size_t index = std::strtoul(number.c_str(), nullptr, 10);
      const bool is_full = kinds != nullptr && kinds->is_array() && index < kinds->size() &&
                           (*kinds)[index] == "full_attention";
      if (!change.is_object() || !seen.emplace(json_text(change), is_full).second) continue;
      if (seen.size() > kMostKindsOfLayers)
        throw BadInput(fmt::format("per_layer_config has more than {} kinds of layers", kMostKindsOfLayers));
      ConfigReader reader = *this;
      reader.config_.update(change);
      ModelConfig own;
      reader.read_layers(own);
      model.layers.push_back(is_full ? own.layers.back() : own.layers.front());
    }
  }

  // Newer configs hold RoPE's numbers in rope_parameters, and there perhaps for each kind of layer.
  static void collect(const Json& json, const std::set<std::string>& keys, std::set<double>& found) {
    for (const auto& [key, value] : json.items()) {
      if (value.is_object() && (key.starts_with("rope_") || key.ends_with("_attention")))
        collect(value, keys, found);
      // Under this type, the factor makes the slower pairs stand still, and they keep their partners.
      if (key == "partial_rotary_factor" && json.value("rope_type", Json()) == "proportional") continue;
      if (keys.contains(key) && value.is_number() && value > 0) found.insert(value.get<double>());
    }
  }

  void read_rope(ModelConfig& model) const {
    std::set<double> thetas, shares;
    const auto gather = [&](const std::set<std::string>& keys, std::set<double>& found) {
      if (const Json* const own = find({"rope_parameters"}); own != nullptr && own->is_object())
        collect(*own, keys, found);
      if (found.empty()) collect(config_, keys, found);
    };
    gather({"rope_theta", "rotary_emb_base", "rope_local_base_freq", "local_rope_theta", "global_rope_theta"},
           thetas);
    gather({"partial_rotary_factor", "rotary_pct", "rope_pct"}, shares);
    const std::optional<Index> apart = count({"qk_rope_head_dim"}), own = count({"rotary_dim"});
    if (thetas.empty() && shares.empty() && !apart && !own && !is_one_of(kTypesWithRope)) return;
    model.rope_head_dim = apart.value_or(model.layers.front().head_dim);
    const double share = shares.empty() || apart ? 1 : std::min(1.0, *shares.rbegin());
    model.rotary_dim =
        std::min(model.rope_head_dim,
                 own.value_or(static_cast<Index>(share * static_cast<double>(model.rope_head_dim))));
    model.rotary_dim -= model.rotary_dim % 2;
    for (const double theta : thetas.empty() ? std::set{1e4} : thetas)
      model.thetas.push_back(std::llround(std::clamp(theta, 2.0, double{INT32_MAX})));
  }

  const Json& whole_;
  Json config_;
  std::string type_;
};

}  // namespace

ModelConfig load_model_config(const std::filesystem::path& path) {
  std::error_code ignored;
  ModelConfig model{std::filesystem::is_directory(path, ignored) ? path / "config.json" : path};
  try {
    const Json json = parse_json(without_infinities(read_text_file(model.file, kLargestConfig)));
    if (!json.is_object()) throw BadInput("a config must be a JSON object");
    ConfigReader(json).read(model);
    return model;
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("--model {}: {}", model.file.string(), error.what()));
  }
}

std::string describe(const ModelConfig& model) {
  const ModelConfig::Layer& layer = model.layers.front();
  std::vector<std::string> parts{
      fmt::format("heads={} kv_heads={} head_dim={}", layer.heads, layer.kv_heads, layer.head_dim)};
  if (layer.v_head_dim != layer.head_dim) parts.push_back(fmt::format("v_head_dim={}", layer.v_head_dim));
  if (model.causal) parts.emplace_back("causal");
  if (layer.window > 0) parts.push_back(fmt::format("window_left={}", layer.window - 1));
  for (const Feature* feature : features()) {
    if (!feature->is_used(model.options)) continue;
    const FieldValue value = feature->fields.front().get(model.options);
    const double* const number = std::get_if<double>(&value);
    parts.push_back(number != nullptr ? fmt::format("{}={:g}", feature->name, *number)
                                      : std::string(feature->name));
  }
  if (model.rotary_dim > 0)
    parts.push_back(fmt::format("rotary_dim={} theta={}", model.rotary_dim, fmt::join(model.thetas, ",")));
  return fmt::format("{}", fmt::join(parts, " "));
}

}  // namespace attncheck
