#include "fuzz/case/saved_call.hpp"

#include <fmt/format.h>

#include <numeric>

#include "fuzz/case/given_call.hpp"
#include "fuzz/case/json_text.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

struct PickKey {
  const char* name;
  Picks SavedCall::*picks;
  Dim dim;
};

constexpr auto kPickKeys = std::to_array<PickKey>({
    {"batch", &SavedCall::picks, Dim::kBatch},
    {"heads", &SavedCall::picks, Dim::kHeads},
    {"kv_heads", &SavedCall::picks, Dim::kKvHeads},
    {"queries", &SavedCall::picks, Dim::kQueries},
    {"keys", &SavedCall::picks, Dim::kKeys},
    {"channels", &SavedCall::picks, Dim::kChannels},
    {"v_channels", &SavedCall::picks, Dim::kValueChannels},
    {"nonzero_channels", &SavedCall::nonzero, Dim::kChannels},
    {"nonzero_v_channels", &SavedCall::nonzero, Dim::kValueChannels},
});

constexpr std::array<std::string_view, 4> kSimplifiedNames{"zeros", "signs", "whole-numbers", "three-bits"};

std::vector<Index> read_indices(const char* name, const Json& list, Index most) {
  const auto refuse = [&](std::string_view cause) {
    return BadInput(fmt::format("call: {} {}", name, cause));
  };
  const auto is_index = [](const Json& entry) {
    return entry.is_number_integer() && entry >= 0 && entry <= INT32_MAX;
  };
  constexpr const char* kForm = "must be a list of indices and of runs [first, last]";
  if (!list.is_array()) throw refuse(kForm);
  std::vector<Index> indices;
  for (const Json& entry : list) {
    const Json run = entry.is_array() ? entry : Json::array({entry, entry});
    if (run.size() != 2 || !is_index(run[0]) || !is_index(run[1]) || run[0] > run[1]) throw refuse(kForm);
    const Index first = run[0], last = run[1];
    if (std::ssize(indices) + last - first >= most)
      throw refuse(fmt::format("lists more than the case's {}", most));
    for (Index index = first; index <= last; ++index) indices.push_back(index);
  }
  return indices;
}

void read_simplified(const Json& json, SavedCall& call) {
  if (!json.is_object()) throw BadInput(R"(call: values must be an object, such as {"q": "zeros"})");
  for (const auto& [name, level] : json.items()) {
    const std::vector<std::string_view> tensors{"q", "k", "v", "do", "bias"};
    if (std::ranges::count(tensors, name) == 0)
      throw BadInput("call: " + unknown_name("tensor", name, tensors));
    const std::string text = level.is_string() ? level.get<std::string>() : json_text(level);
    const auto* const found = std::ranges::find(kSimplifiedNames, text);
    if (found == kSimplifiedNames.end())
      throw BadInput("call: " +
                     unknown_name("values", text, {kSimplifiedNames.begin(), kSimplifiedNames.end()}));
    call.simplified[name] = static_cast<Simplified>(found - kSimplifiedNames.begin());
  }
}

}  // namespace

std::vector<Index> all_indices(Index count) {
  std::vector<Index> indices(static_cast<size_t>(count));
  std::iota(indices.begin(), indices.end(), Index{0});
  return indices;
}

std::vector<std::pair<Index, Index>> runs_of(const std::vector<Index>& indices) {
  std::vector<std::pair<Index, Index>> runs;
  for (const Index index : indices) {
    if (runs.empty() || runs.back().second + 1 != index) runs.emplace_back(index, index);
    runs.back().second = index;
  }
  return runs;
}

Json saved_call_json(const SavedCall& call) {
  Json json{{"file", call.path}};
  for (const PickKey& key : kPickKeys) {
    const auto found = (call.*key.picks).find(key.dim);
    if (found == (call.*key.picks).end()) continue;
    Json& list = json[key.name] = Json::array();
    for (const auto& [first, last] : runs_of(found->second))
      list.push_back(first == last ? Json(first) : Json::array({first, last}));
  }
  for (const auto& [name, level] : call.simplified)
    json["values"][name] = kSimplifiedNames[static_cast<size_t>(level)];
  return json;
}

SavedCall saved_call_from(const Json& json, const Case& subject) {
  if (!json.is_object() || !json.contains("file") || !json["file"].is_string())
    throw BadInput(R"(call must be an object that names a file, such as {"file": "call.safetensors"})");
  SavedCall call{json["file"].get<std::string>()};
  for (const auto& [name, value] : json.items()) {
    const auto* const key = std::ranges::find(kPickKeys, name, &PickKey::name);
    if (key != kPickKeys.end()) {
      (call.*key->picks)[key->dim] = read_indices(key->name, value, subject.*size_field(key->dim));
    } else if (name == "values") {
      read_simplified(value, call);
    } else if (name != "file") {
      std::vector<std::string_view> known{"file", "values"};
      std::ranges::transform(kPickKeys, std::back_inserter(known), &PickKey::name);
      throw BadInput("call: " + unknown_name("key", name, known));
    }
  }
  return call;
}

}  // namespace attncheck
