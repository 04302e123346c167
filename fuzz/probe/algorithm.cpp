#include "fuzz/probe/algorithm.hpp"

#include <fmt/format.h>

#include <numbers>
#include <numeric>

namespace attncheck {
namespace {

constexpr auto kNamedConstants =
    std::to_array<std::pair<const char*, double>>({{"0", 0},
                                                   {"1", 1},
                                                   {"2", 2},
                                                   {"log2e", std::numbers::log2e},
                                                   {"two_pi", 2 * std::numbers::pi},
                                                   {"minus_inf", -kInfinity}});

bool is_reduction(const Operator* op) { return op->apply == nullptr; }

template <DType kType>
double narrowed(double value, double /*unused*/) {
  return round_to(kType, static_cast<float>(value));
}

bool take_if_next(std::string_view& text, std::string_view symbol) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  if (!text.starts_with(symbol)) return false;
  text.remove_prefix(symbol.size());
  return true;
}

std::string_view take_name(std::string_view& text) {
  take_if_next(text, "");
  const std::string_view name = text.substr(0, text.find_first_of(" (),;"));
  text.remove_prefix(name.size());
  return name;
}

}  // namespace

size_t start_of(const Expression& expression, size_t last) {
  for (size_t lacking = expression[last].operands(); lacking > 0;)
    lacking += expression[--last].operands() - 1;
  return last;
}

std::span<const Operator> algorithm_operators() {
  using enum Operator::Form;
  static const std::vector<Operator> all = [] {
    const std::span real = operators_on(Numbers::kReal);
    std::vector<Operator> list(real.begin(), real.end());
    list.insert(list.end(), {{"sum", kFunction, 0, nullptr},
                             {"largest", kFunction, 0, nullptr},
                             {"cos", kFunction, 0, [](double a, double) { return std::cos(a); }},
                             {"sin", kFunction, 0, [](double a, double) { return std::sin(a); }},
                             {"floor", kFunction, 0, [](double a, double) { return std::floor(a); }},
                             {"ceil", kFunction, 0, [](double a, double) { return std::ceil(a); }},
                             {"to_bf16", kFunction, 0, narrowed<DType::kBf16>},
                             {"to_fp16", kFunction, 0, narrowed<DType::kFp16>},
                             {"pow", kCall, 0, [](double a, double b) { return std::pow(a, b); }},
                             {"fmod", kCall, 0, [](double a, double b) { return std::fmod(a, b); }}});
    return list;
  }();
  return all;
}

const Operator* operator_named(std::string_view symbol, size_t operands) {
  const std::span all = algorithm_operators();
  const auto found = std::ranges::find_if(
      all, [=](const Operator& op) { return op.symbol == symbol && Symbol{&op}.operands() == operands; });
  if (found == all.end()) throw std::logic_error(fmt::format("an algorithm has no operator {}", symbol));
  return &*found;
}

Algorithm::Algorithm(std::string_view text, std::span<const Input> inputs)
    : first_local_(kNamedConstants.size() + inputs.size()) {
  for (const auto& [name, value] : kNamedConstants) names_.emplace_back(name);
  is_per_term_.resize(names_.size());
  for (const Input& input : inputs) {
    names_.push_back(input.name);
    is_per_term_.push_back(input.is_per_term ? 1 : 0);
  }
  while (take_if_next(text, "") && !text.empty()) {
    Assignment& assignment = code_.emplace_back();
    if (take_if_next(text, "{") || take_if_next(text, "}")) continue;
    const std::string_view target = take_name(text);
    take_if_next(text, "=");
    parse_sum(text, assignment.value, Operator::Form::kSum);
    take_if_next(text, ";");
    if (std::ranges::count(names_, target) == 0) names_.emplace_back(target);
    assignment.target = variable_named(target);
    is_per_term_.resize(names_.size());
    std::vector<uint8_t> kinds;
    for (const Symbol& symbol : assignment.value) {
      const auto first = kinds.end() - static_cast<ptrdiff_t>(symbol.operands());
      const bool is_tile = symbol.op == nullptr
                               ? is_per_term_[symbol.variable] != 0
                               : !is_reduction(symbol.op) && std::count(first, kinds.end(), 1) > 0;
      kinds.erase(first, kinds.end());
      kinds.push_back(is_tile ? 1 : 0);
    }
    is_per_term_[assignment.target] |= kinds.back();
  }
  held_.resize(names_.size());
}

size_t Algorithm::variable_named(std::string_view name) const {
  const auto found = std::ranges::find(names_, name);
  if (found == names_.end()) throw std::logic_error(fmt::format("an algorithm has no variable {}", name));
  return static_cast<size_t>(found - names_.begin());
}

void Algorithm::parse_sum(std::string_view& text, Expression& parsed, Operator::Form form) const {
  const bool is_sum = form == Operator::Form::kSum;
  const auto parse_part = [&] {
    is_sum ? parse_sum(text, parsed, Operator::Form::kProduct) : parse_factor(text, parsed);
  };
  parse_part();
  for (;;) {
    const std::array symbols = is_sum ? std::array{"+", "-"} : std::array{"*", "/"};
    const auto* const found =
        std::ranges::find_if(symbols, [&](const char* symbol) { return take_if_next(text, symbol); });
    if (found == symbols.end()) return;
    parse_part();
    parsed.push_back({operator_named(*found, 2)});
  }
}

void Algorithm::parse_factor(std::string_view& text, Expression& parsed) const {
  const std::string_view name = take_name(text);
  if (!take_if_next(text, "(")) return parsed.push_back({nullptr, variable_named(name)});
  size_t operands = 1;
  for (parse_sum(text, parsed, Operator::Form::kSum); take_if_next(text, ","); ++operands)
    parse_sum(text, parsed, Operator::Form::kSum);
  take_if_next(text, ")");
  if (!name.empty()) parsed.push_back({operator_named(name, operands)});
}

std::string Algorithm::text_of(const Assignment& assignment) const {
  return fmt::format("{} = {}", names_[assignment.target],
                     text_of(assignment.value, assignment.value.size() - 1));
}

std::string Algorithm::text_of(const Expression& expression, size_t last) const {
  const auto [op, variable] = expression[last];
  if (op == nullptr) return names_[variable];
  if (op->form == Operator::Form::kFunction)
    return fmt::format("{}({})", op->symbol, text_of(expression, last - 1));
  const size_t left = start_of(expression, last - 1) - 1;
  if (op->form == Operator::Form::kCall)
    return fmt::format("{}({}, {})", op->symbol, text_of(expression, left), text_of(expression, last - 1));
  const auto part = [&, form = op->form](size_t end) {
    const Operator* const inner = expression[end].op;
    const bool binds_less = inner != nullptr && (inner->form < form || (end != left && inner->form == form));
    return binds_less ? fmt::format("({})", text_of(expression, end)) : text_of(expression, end);
  };
  return fmt::format("{} {} {}", part(left), op->symbol, part(last - 1));
}

bool Algorithm::assign(const Assignment& assignment, size_t terms) const {
  stack_.clear();
  scratch_.resize(std::max(scratch_.size(), assignment.value.size()));
  std::vector<double>* result = scratch_.data();
  for (const Symbol& symbol : assignment.value) {
    if (symbol.op == nullptr) {
      if (values_[symbol.variable].first == nullptr) return false;
      stack_.push_back(values_[symbol.variable]);
      continue;
    }
    const Operand right = stack_.back();
    if (symbol.operands() == 2) stack_.pop_back();
    Operand& left = stack_.back();
    const bool is_tile = left.is_tile || right.is_tile, reduces = is_reduction(symbol.op);
    if (reduces && terms == 0) return false;
    result->resize(std::max<size_t>({result->size(), terms, 1}));
    double* const numbers = (result++)->data();
    const size_t count = is_tile ? terms : 1, left_step = left.is_tile ? 1 : 0,
                 right_step = right.is_tile ? 1 : 0;
    if (!reduces) {
      for (size_t n = 0; n < count; ++n)
        numbers[n] = symbol.op->apply(left.first[n * left_step], right.first[n * right_step]);
    } else if (symbol.op->symbol[0] == 's') {
      numbers[0] = is_tile ? std::accumulate(left.first, left.first + terms, 0.0)
                           : *left.first * static_cast<double>(terms);
    } else {
      numbers[0] = *std::max_element(left.first, left.first + count);
    }
    left = {numbers, is_tile && !reduces};
  }
  const Operand value = stack_.back();
  if (value.is_tile && is_per_term_[assignment.target] == 0) return false;
  std::vector<double>& held = held_[assignment.target];
  if (value.first != held.data()) held.assign(value.first, value.first + (value.is_tile ? terms : 1));
  values_[assignment.target] = {held.data(), value.is_tile};
  return true;
}

std::optional<double> Algorithm::run(const Code& code, const Numbering& inputs,
                                     std::span<const size_t> tile_ends, size_t result) const {
  const size_t first_input = kNamedConstants.size();
  values_.assign(names_.size(), {});
  for (size_t n = 0; n < first_local_; ++n) {
    if (is_per_term_[n] == 0)
      values_[n].first = n < first_input ? &kNamedConstants[n].second : inputs[n - first_input].data();
  }
  const auto is_brace = [](const Assignment& assignment) { return assignment.value.empty(); };
  const auto open = std::ranges::find_if(code, is_brace),
             close = std::find_if(open + 1, code.end(), is_brace);
  const auto assign_all = [&](auto first, auto end, size_t terms) {
    return std::all_of(first, end, [&](const Assignment& assignment) { return assign(assignment, terms); });
  };
  if (!assign_all(code.begin(), open, 0)) return std::nullopt;
  size_t start = 0;
  for (const size_t end : tile_ends) {
    for (size_t n = first_input; n < first_local_; ++n) {
      if (is_per_term_[n] != 0) values_[n] = {inputs[n - first_input].data() + start, true};
    }
    if (!assign_all(open + 1, close, end - start)) return std::nullopt;
    start = end;
    std::ranges::replace_if(values_, &Operand::is_tile, Operand{});
  }
  if (!assign_all(close + 1, code.end(), 0) || values_[result].first == nullptr) return std::nullopt;
  return *values_[result].first;
}

}  // namespace attncheck
