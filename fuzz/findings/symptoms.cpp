#include "fuzz/findings/symptoms.hpp"

#include <fmt/format.h>

#include "fuzz/case/json_text.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

constexpr double kAnyFiniteError = 2;

// Sizes and addresses differ from case to case.
std::string with_numbers_masked(std::string_view text) {
  std::string masked;
  for (const char letter : text) {
    const bool in_number = letter >= '0' && letter <= '9';
    if (!in_number || !masked.ends_with('#')) masked += in_number ? '#' : letter;
  }
  return masked;
}

// It ends before any character that takes several bytes, so that no cut falls within one.
std::string start_of(const std::string& message) {
  constexpr size_t kTellingLetters = 100;
  const auto end = std::ranges::find_if(message, [](char letter) { return letter < ' ' || letter > '~'; });
  return with_numbers_masked({message.begin(), end}).substr(0, kTellingLetters);
}

double error_from(const Json& json, const std::string& output) {
  if (json == "finite") return kAnyFiniteError;
  if (json == "any") return kNonFiniteError;
  if (json.is_number() && json > 0 && json <= kAnyFiniteError) return json.get<double>();
  throw BadInput(
      fmt::format(R"(the error of {} must be a number above 0 and up to 2, "finite" or "any")", output));
}

}  // namespace

Symptoms Symptoms::of(const Verdict& failure) {
  if (failure.has_wrong_results()) return {failure.relative_error};
  return failure.failure == Failure::kHang ? Symptoms{} : Symptoms{.message = start_of(failure.detail)};
}

bool Symptoms::include(const Verdict& failure) const {
  return with_numbers_masked(failure.detail).find(with_numbers_masked(message)) != std::string::npos &&
         (std::ranges::max(errors) == 0 ||
          std::ranges::equal(failure.relative_error, errors, std::less_equal{}));
}

void Symptoms::add(const Symptoms& more) {
  if (empty()) message = more.message;
  if (!more.empty()) message.erase(std::ranges::mismatch(message, more.message).in1, message.end());
  for (size_t n = 0; n < errors.size(); ++n) errors[n] = std::max(errors[n], more.errors[n]);
}

Symptoms Symptoms::rounded_up() const {
  constexpr std::array kSteps{0.01, 0.02, 0.05, 0.1, 0.2, 0.5};
  Symptoms rounded = *this;
  for (double& error : rounded.errors) {
    if (error == 0 || error >= kAnyFiniteError) continue;
    const auto* const step = std::ranges::lower_bound(kSteps, 1.5 * error);
    error = step == kSteps.end() ? kAnyFiniteError : *step;
  }
  return rounded;
}

bool Symptoms::match(const Symptoms& other) const {
  return std::ranges::equal(errors, other.errors, [](double one, double two) {
    return std::abs(one - two) <= 0.03 * std::max(one, two) + unit_roundoff(DType::kBf16);
  });
}

Json to_json(const Symptoms& symptoms) {
  Json json = Json::object();
  for (size_t n = 0; n < kOutputNames.size(); ++n) {
    const double error = symptoms.errors[n];
    if (error == 0) continue;
    json["errors"][kOutputNames[n]] = error > kAnyFiniteError    ? Json("any")
                                      : error == kAnyFiniteError ? Json("finite")
                                                                 : Json(error);
  }
  if (!symptoms.message.empty()) json["message"] = symptoms.message;
  return json;
}

Symptoms symptoms_in(const Json& object) {
  Symptoms symptoms;
  if (object.contains("message")) {
    if (!object["message"].is_string()) throw BadInput("message must be text");
    symptoms.message = object["message"].get<std::string>();
  }
  if (!object.contains("errors")) return symptoms;
  const Json& errors = object["errors"];
  if (!errors.is_object() || errors.empty()) throw BadInput(R"(errors must be an object like {"dq": 0.1})");
  for (const auto& item : errors.items()) {
    const auto* const output = std::ranges::find(kOutputNames, item.key());
    if (output == kOutputNames.end())
      throw BadInput(unknown_name("output", item.key(), {kOutputNames.begin(), kOutputNames.end()}));
    symptoms.errors[output - kOutputNames.begin()] = error_from(item.value(), item.key());
  }
  return symptoms;
}

}  // namespace attncheck
