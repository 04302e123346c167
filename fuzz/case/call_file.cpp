#include "fuzz/case/call_file.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/given_call.hpp"
#include "fuzz/case/json_text.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/case/safetensors.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

constexpr std::string_view kStridesSuffix = "_strides";
// What the metadata says for people and other programs. Conventions are the kernel's to declare.
constexpr std::array<std::string_view, 9> kRemarks{"attncheck", "version",    "name",     "function", "note",
                                                   "format",    "empty_rows", "lse_base", "precision"};

std::string in_lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

// Metadata is all text, which people make with json.dumps or with str.
FieldValue option_value(const std::string& text) {
  const std::string word = in_lower_case(text);
  const Json json = word == "none" ? Json() : Json::parse(word, nullptr, false);
  if (json.is_null()) return {};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number()) return json.get<double>();
  return json.is_string() ? json.get<std::string>() : word;
}

RawTensor raw_tensor(const std::string& name, const SafetensorsFile::Entry& entry) {
  const auto* const format = std::ranges::find(kFormats, entry.type, &Format::safetensors_name);
  if (format == kFormats.end()) {
    throw BadInput(fmt::format("the tensor {} has the type {}, which no kernel takes", in_quotes(name),
                               in_quotes(entry.type)));
  }
  std::vector<Index> stride(entry.shape.size(), 1);
  const bool is_empty = std::ranges::count(entry.shape, 0) > 0;  // its other sizes may then be anything
  for (size_t axis = stride.size(); axis > 1 && !is_empty; --axis)
    stride[axis - 2] = stride[axis - 1] * entry.shape[axis - 1];
  return {entry.data, format->type, entry.shape, stride};
}

// The view that breaks the same assumptions as these strides do.
View nearest_view(const GivenTensor& tensor, Layout layout) {
  const auto& [data, type, shape, stride] = tensor;
  if (shape[3] > 1 && stride[3] != 1)
    return shape[2] > 1 && stride[2] == 1 ? View::kChannelMajor : View::kSpaced;
  for (const int axis : {2, 1, 0}) {
    if (shape[axis] > 1 && stride[axis] == 0)
      return static_cast<View>(static_cast<int>(View::kBroadcastBatch) + axis);
  }
  const bool tokens_outside = shape[1] > 1 && shape[2] > 1 ? stride[2] > stride[1] : layout == Layout::kBshd;
  const std::array order = tokens_outside ? std::array{1, 2, 0} : std::array{2, 1, 0};
  Index pitch = shape[3];
  for (const int axis : order) {
    if (shape[axis] > 1 && stride[axis] != pitch)
      return tokens_outside && axis == 2 ? View::kPacked : axis == order[0] ? View::kPadded : View::kSliced;
    pitch *= shape[axis];
  }
  return tokens_outside == (layout == Layout::kBshd) ? View::kDense : View::kTransposed;
}

void take_strides(const std::string& key, const std::string& text,
                  const std::map<std::string, RawTensor>& tensors, Case& c) {
  const std::string name = key.substr(0, key.size() - kStridesSuffix.size());
  if (!tensors.contains(name))
    throw BadInput(fmt::format("it has {}, but lacks the tensor {}", in_quotes(key), in_quotes(name)));
  RawTensor raw = tensors.at(name);
  std::string list = text;  // which may be a Python tuple
  std::ranges::replace(list, '(', '[');
  std::ranges::replace(list, ')', ']');
  const Json json = Json::parse(list, nullptr, false);
  if (!json.is_array() || json.size() != raw.shape.size() ||
      !std::ranges::all_of(json, &Json::is_number_integer))
    throw BadInput(
        fmt::format("{} must list {} whole numbers, not {}", key, raw.shape.size(), in_quotes(text)));
  raw.stride = json.get<std::vector<Index>>();

  const Operand& operand = *std::ranges::find(attention_operation().operands(), name, &Operand::name);
  if (operand.view == nullptr || operand.output) return;
  const Layout layout = operand.follows_layout ? c.layout : Layout::kBhsd;
  GivenTensor tensor = with_four_axes(operand, raw, layout);
  if (tensor.shape[2] < operand.shape_in(c)[2]) tensor.stride[2] = 0;
  tensor.shape = operand.shape_in(c);
  c.*operand.view = nearest_view(tensor, layout);
}

bool is_export(const SafetensorsFile& file) { return file.metadata.contains("case"); }

// Its inputs are [B, H, S, D], and its other tensors are no kernel's results.
GivenCall exported_call(const SafetensorsFile& file) {
  std::map<std::string, RawTensor> tensors;
  for (const Operand& operand : attention_operation().operands()) {
    const auto found = file.tensors.find(operand.name);
    if (found != file.tensors.end() && !operand.output)
      tensors.emplace(operand.name, raw_tensor(operand.name, found->second));
  }
  const Case subject = parse_case_file(file.metadata.at("case")).subject;
  CallOptions types;
  for (const char* name : {"dtype", "q_dtype", "kv_dtype"}) types[name] = field_named(name).get(subject);
  // Beside a quantised cache, it has every tensor in float32.
  if (subject.kv_dtype) types["dtype"] = std::string("fp32");
  GivenCall call = given_call(types, tensors);
  call.subject = subject;
  return call;
}

GivenCall described_call(const SafetensorsFile& file) {
  CallOptions options;
  for (const auto& [key, text] : file.metadata) {
    if (std::ranges::count(kRemarks, key) == 0 && !key.ends_with(kStridesSuffix))
      options[key] = option_value(text);
  }
  std::map<std::string, RawTensor> tensors;
  for (const char* name : {"q", "k", "v"}) {
    if (!file.tensors.contains(name)) throw BadInput(fmt::format("it lacks the tensor {}", name));
  }
  for (const auto& [name, entry] : file.tensors) tensors.emplace(name, raw_tensor(name, entry));
  GivenCall call = given_call(options, tensors);
  for (const auto& [key, text] : file.metadata) {
    if (key.ends_with(kStridesSuffix)) take_strides(key, text, tensors, call.subject);
  }
  // By way of a case file, whose sizes have limits.
  call.subject = case_file_from(to_json(CaseFile{call.subject})).subject;
  return call;
}

GivenCall call_in(const SafetensorsFile& file) {
  if (const auto version = file.metadata.find("version"); version != file.metadata.end()) {
    const Json number = Json::parse(version->second, nullptr, false);
    require_version({{"version", number.is_number() ? number : Json(version->second)}}, "saved calls",
                    kCallFormatVersion);
  }
  GivenCall call = is_export(file) ? exported_call(file) : described_call(file);
  call.storage = file.mapping;
  return call;
}

void require_picked(const Operand& operand, const GivenCall& given, const Case& c, const Picks& picks) {
  const auto found = given.tensors.find(operand.name);
  if (found == given.tensors.end()) throw BadInput(fmt::format("it lacks the tensor {}", operand.name));
  const GivenTensor& tensor = found->second;
  if (!c.kv_dtype && std::holds_alternative<DType Case::*>(operand.type) &&
      tensor.type != operand.type_in(c)) {
    throw BadInput(fmt::format("its {} is {}, but the case's is {}", operand.name,
                               format_of(tensor.type).name, format_of(operand.type_in(c)).name));
  }
  for (size_t axis = 0; axis < operand.dims.size(); ++axis) {
    const Index held = tensor.shape[axis], wanted = operand.whole_shape(c)[axis];
    const auto picked = picks.find(operand.dims[axis]);
    const bool fits = picked == picks.end()
                          ? held == wanted
                          : std::ssize(picked->second) == wanted && std::ranges::max(picked->second) < held;
    if (fits || (held == 1 && (operand.own_axes != nullptr || operand.own_shape != nullptr))) continue;
    throw BadInput(
        fmt::format("its {} has the shape [{}], which does not hold the entries that the case takes",
                    operand.name, fmt::join(shown(operand.dims, tensor.shape), ", ")));
  }
}

GivenCall open_for(const Case& subject, const SavedCall& call) {
  try {
    if (subject.op != Op::kAttention) throw BadInput("a saved call is one of attention");
    if (subject.page_table == Pages::kShared) throw BadInput("saved tensors cannot be given on shared pages");
    GivenCall given = call_in(open_safetensors(call.path));
    for (const Operand& operand : attention_operation().operands()) {
      const bool is_listed = subject.key_indices && operand.name == std::string_view("mask");
      if (is_listed || (!operand.output && element_count(operand.shape_in(subject)) > 0))
        require_picked(operand, given, subject, call.picks);
    }
    return given;
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("the saved call {}: {}", call.path, error.what()));
  }
}

// The way in which it was held is kept only where the kernel has that way too.
void take_storage(const OpDeclaration& d, Case& c) {
  if (c.is_per_sequence()) c.causal_align = CausalAlign::kPerSequence;
  if (!in_set(d.q_storages, c.q_storage)) c.q_storage = static_cast<Storage>(std::countr_zero(d.q_storages));
  if (!in_set(d.kv_storages, c.kv_storage))
    c.kv_storage = static_cast<Storage>(std::countr_zero(d.kv_storages));
  c.page_size =
      d.page_sizes.at_least(c.page_size).value_or(d.page_sizes.at_most(c.page_size).value_or(c.page_size));
  c.new_keys = c.new_keys && d.has(ATTNCHECK_NEW_KEYS);
  c.appends = c.new_keys && d.has(ATTNCHECK_APPENDS);
  // Finer scales can stand for coarser ones.
  if (const uint32_t finer = d.scales << 1 >> static_cast<int>(c.scales);
      finer != 0 && c.scales != Scales::kNone)
    c.scales = static_cast<Scales>(static_cast<int>(c.scales) + std::countr_zero(finer));
  Case listed = c;
  listed.mask = Mask::kNone;
  listed.key_indices = true;
  if (c.mask != Mask::kNone && c.mask_axes <= Axes::kBatch && c.is_paged() && d.has(ATTNCHECK_KEY_INDICES) &&
      !d.has(ATTNCHECK_MASK) && contradiction(listed) == nullptr)
    c = canonical(listed);
}

float simplified_value(float value, Simplified level) {
  if (!std::isfinite(value)) return value;
  switch (level) {
    case Simplified::kZeros: return 0;
    case Simplified::kSigns: return value == 0 ? 0 : std::copysign(1.0F, value);
    case Simplified::kWholeNumbers: return std::nearbyint(value) + 0.0F;  // which makes -0 into 0
    case Simplified::kThreeBits: break;
  }
  constexpr uint32_t kSignExponentAndTwoBits = 0xffe00000;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & kSignExponentAndTwoBits);
}

void simplify_values(const Operand& operand, const SavedCall& call, AttentionProblem& p) {
  const auto level = call.simplified.find(operand.name);
  const auto nonzero = call.nonzero.find(operand.dims[3]);
  const OperandValues old = operand.get(&p);
  if (operand.output || old.empty() || (level == call.simplified.end() && nonzero == call.nonzero.end()))
    return;
  const auto picked = call.picks.find(operand.dims[3]);
  const auto* const first = static_cast<const float*>(old.data);
  std::vector<float> values(first, first + element_count(old.shape));
  for (Index c = 0; c < old.shape[3]; ++c) {
    const bool is_zeroed =
        nonzero != call.nonzero.end() &&
        std::ranges::count(nonzero->second, picked == call.picks.end() ? c : picked->second[c]) == 0;
    if (!is_zeroed && level == call.simplified.end()) continue;
    for (Index n = c; n < std::ssize(values); n += old.shape[3])
      values[n] = is_zeroed ? 0 : simplified_value(values[n], level->second);
  }
  operand.set(&p, {old.shape, old.type, values.data()});
}

}  // namespace

bool has_call_extension(const std::filesystem::path& path) {
  return in_lower_case(path.extension()) == ".safetensors";
}

bool holds_a_call(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::exists(std::filesystem::path(path).replace_extension(".py"), ignored) &&
      std::filesystem::exists(std::filesystem::path(path).replace_extension(".json"), ignored))
    return false;
  const SafetensorsFile file = open_safetensors(path);
  return file.metadata.contains("attncheck") || (!is_export(file) && file.tensors.contains("q"));
}

CaseFile load_call_file(const std::filesystem::path& path) {
  const SafetensorsFile file = open_safetensors(path);
  if (is_export(file) && !file.metadata.contains("attncheck"))
    return parse_case_file(file.metadata.at("case"));
  return {.subject = call_in(file).subject,
          .call = SavedCall{std::filesystem::absolute(path).lexically_normal()}};
}

CaseFile load_case_or_call(const std::filesystem::path& path) {
  if (has_call_extension(path)) return load_case_files({path}).cases.at(0).file;
  CaseFile file = load_case_file(path);
  require_saved_tensors(file);
  return file;
}

void require_saved_tensors(const CaseFile& file) {
  if (file.call) open_for(file.subject, *file.call);
}

AttentionProblem build_saved_call(const Case& subject, const SavedCall& call) {
  AttentionProblem p = problem_of(open_for(subject, call), subject, call.picks);
  for (const Operand& operand : attention_operation().operands()) simplify_values(operand, call, p);
  for (const Feature* feature : features()) {
    // V must stay a part of K, whatever has been dropped of either.
    if (feature->name == "v_in_k" && feature->is_used(subject)) feature->adjust_values(subject, p);
  }
  return p;
}

std::vector<std::string> adapt_saved_call(const Declaration& declaration, CaseFile& file) {
  if (!file.call) return {};
  const OpDeclaration& d = declaration.of(file.subject.op);
  Case& c = file.subject;
  std::vector<std::string> changes;
  std::vector<const char*> copied;
  c.align = std::max(c.align, d.align);
  take_storage(d, c);
  if (c.unused_keys == MaskedKeys::kNan && !d.has(ATTNCHECK_ANY_UNUSED_KEYS)) {
    c.unused_keys = MaskedKeys::kPlain;
    changes.emplace_back(
        "a saved call has NaN in unused slots, which the kernel does not declare, so they got finite values");
  }
  c.v_in_k = d.has(ATTNCHECK_V_IN_K) && c.v_head_dim <= c.head_dim;
  if (c.v_in_k) c.v_view = View::kDense;
  for (const Operand& operand : attention_operation().operands()) {
    if (operand.view == nullptr) continue;
    const auto place =
        static_cast<size_t>(std::ranges::find(kViewMembers, operand.view) - kViewMembers.begin());
    if (strided_level(c.*operand.view) <= d.strided[place]) continue;
    c.*operand.view = View::kDense;
    copied.push_back(operand.name);
  }
  if (!copied.empty()) {
    changes.push_back(
        fmt::format("a saved call has strides that the kernel does not declare, so it got dense copies of {}",
                    fmt::join(copied, ", ")));
  }
  if (c.kv_heads != c.heads && !d.has(ATTNCHECK_GQA)) {
    const std::vector<Index> own =
        file.call->picks.try_emplace(Dim::kKvHeads, all_indices(c.kv_heads)).first->second;
    std::vector<Index>& repeated = file.call->picks[Dim::kKvHeads] = {};
    for (Index h = 0; h < c.heads; ++h) repeated.push_back(own[h / (c.heads / c.kv_heads)]);
    c.kv_heads = c.heads;
    changes.emplace_back(
        "a saved call has grouped heads, which the kernel does not declare, so K and V were repeated");
  }
  c = canonical(c);
  return changes;
}

}  // namespace attncheck
