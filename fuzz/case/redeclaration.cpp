#include "fuzz/case/redeclaration.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/precisions.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

// The first of these that the kernel offers.
const OpDeclaration& offered_among(const Declaration& d, const std::vector<Op>& ops) {
  const auto found = std::ranges::find_if(ops, [&](Op op) { return d.of(op).offered; });
  return d.of(found == ops.end() ? ops.front() : *found);
}

// The member is a set of the values of a case field.
Convention set_convention(std::string_view name, uint32_t OpDeclaration::*member) {
  const std::vector<Op> ops = field_named(name).only_for;
  return {name, field_named(name).choices,
          [=](const Declaration& d) {
            const uint32_t set = offered_among(d, ops).*member;
            return std::has_single_bit(set) ? std::optional<size_t>(std::countr_zero(set)) : std::nullopt;
          },
          [=](Declaration& d, size_t value) {
            for (const Op op : ops) d.of(op).*member = 1U << value;
          }};
}

Convention numbered_convention(std::string_view name, std::vector<std::string_view> values,
                               uint32_t OpDeclaration::*member) {
  return {name, std::move(values),
          [=](const Declaration& d) {
            return size_t{offered_among(d, {Op::kAttention, Op::kMerge}).*member};
          },
          [=](Declaration& d, size_t value) {
            d.attention.*member = d.merge.*member = static_cast<uint32_t>(value);
          }};
}

// The second value sets the bit.
Convention feature_convention(std::string_view name, std::vector<std::string_view> values, uint64_t bit) {
  return {name, std::move(values), [=](const Declaration& d) { return d.attention.has(bit) ? size_t{1} : 0; },
          [=](Declaration& d, size_t value) {
            d.attention.features = (d.attention.features & ~bit) | (value == 1 ? bit : 0);
          }};
}

std::vector<Convention> make_conventions() {
  std::vector<Convention> table{
      set_convention("layout", &OpDeclaration::layouts),
      set_convention("causal_align", &OpDeclaration::causal_aligns),
      numbered_convention("empty_rows", {"zero", "mean", "never"}, &OpDeclaration::empty_rows),
      numbered_convention("lse_base", {"e", "2"}, &OpDeclaration::lse_base),
      numbered_convention("empty_lse", {"any", "-inf", "+inf"}, &OpDeclaration::empty_lse)};
  for (const Feature* feature : features()) {
    for (const auto& [name, bit] : feature->conventions())
      table.push_back(feature_convention(name, {"True", "False"}, bit));
  }
  table.insert(table.end(), {feature_convention("unused_keys", {"finite", "any"}, ATTNCHECK_ANY_UNUSED_KEYS),
                             set_convention("pairing", &OpDeclaration::pairings),
                             set_convention("rounding", &OpDeclaration::roundings)});
  return table;
}

// The pieces between separators that are outside brackets, without the spaces, quotes and brackets around.
std::vector<std::string_view> split_outside_brackets(std::string_view text, char separator) {
  constexpr std::string_view kWrapping = " \"'";
  std::vector<std::string_view> pieces;
  int depth = 0;
  for (size_t first = 0, end = 0; end <= text.size(); ++end) {
    const char letter = end < text.size() ? text[end] : separator;
    depth += std::ranges::count("{[(", letter) > 0 ? 1 : std::ranges::count("}])", letter) > 0 ? -1 : 0;
    if (letter != separator || (depth > 0 && end < text.size())) continue;
    std::string_view piece = text.substr(first, end - first);
    piece.remove_prefix(std::min(piece.find_first_not_of(kWrapping), piece.size()));
    if (!piece.empty()) pieces.push_back(piece.substr(0, piece.find_last_not_of(kWrapping) + 1));
    first = end + 1;
  }
  return pieces;
}

size_t place_among(const std::vector<std::string_view>& names, std::string_view name, std::string_view what) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) throw BadInput(unknown_name(what, name, names));
  return static_cast<size_t>(found - names.begin());
}

uint32_t precision_from(const std::vector<std::string_view>& chosen) {
  std::vector<std::string_view> names(kDeclarableRoundings.size());
  std::ranges::transform(kDeclarableRoundings, names.begin(), &DeclarableRounding::name);
  uint32_t bits = 0;
  for (const std::string_view name : chosen) bits |= 1U << place_among(names, name, "precision");
  return bits;
}

}  // namespace

std::string Convention::argument(size_t value) const {
  const std::string_view text = values[value];
  const bool is_bare = text == "2" || text == "True" || text == "False";
  return is_bare ? fmt::format("{}={}", name, text) : fmt::format("{}=\"{}\"", name, text);
}

std::span<const Convention> declarable_conventions() {
  static const std::vector<Convention> table = make_conventions();
  return table;
}

std::string precision_argument(const Precision& precision) {
  std::vector<std::string> names;
  for (const DeclarableRounding& rounding : kDeclarableRoundings) {
    if (precision.*rounding.flag) names.push_back(in_quotes(rounding.name));
  }
  return names.empty() ? "precision=()" : fmt::format("precision={{{}}}", fmt::join(names, ", "));
}

std::string widest_arguments() { return precision_argument(kWidestPrecision) + R"(, rounding="any")"; }

std::vector<Argument> arguments_in(std::string_view text) {
  std::vector<Argument> arguments;
  for (const std::string_view argument : split_outside_brackets(text, ',')) {
    const std::vector<std::string_view> sides = split_outside_brackets(argument, '=');
    if (sides.size() != 2)
      throw BadInput(fmt::format("{} is not an argument such as lse_base=2", in_quotes(argument)));
    const bool is_set = sides[1].find_first_of("{[(") == 0;
    const std::string_view values = is_set ? sides[1].substr(1, sides[1].find_last_of("}])") - 1) : sides[1];
    arguments.push_back({sides[0], split_outside_brackets(values, ',')});
  }
  return arguments;
}

std::string joined_arguments(const std::string& first, const std::string& second) {
  return first.empty() || second.empty() ? first + second : first + ", " + second;
}

Declaration redeclared(Declaration declaration, std::string_view arguments) {
  const std::span conventions = declarable_conventions();
  std::vector<std::string_view> names(conventions.size() + 1, "precision");
  std::ranges::transform(conventions, names.begin(), &Convention::name);
  for (const auto& [name, values] : arguments_in(arguments)) {
    const size_t place = place_among(names, name, "argument");
    if (place == conventions.size()) {
      declaration.attention.precision = precision_from(values);
      continue;
    }
    if (values.size() != 1) throw BadInput(fmt::format("{} takes one value", name));
    conventions[place].set(declaration, place_among(conventions[place].values, values[0], name));
  }
  return declaration;
}

Case conforming_to(const Declaration& declaration, Case c) {
  const OpDeclaration& d = declaration.of(c.op);
  if (c.unused_keys == MaskedKeys::kNan && !d.has(ATTNCHECK_ANY_UNUSED_KEYS))
    c.unused_keys = MaskedKeys::kLarge;
  if (!in_set(d.pairings, c.pairing)) c.pairing = static_cast<Pairing>(std::countr_zero(d.pairings));
  return in_declared_alignment(declaration, in_conventions_of(declaration, c));
}

}  // namespace attncheck
