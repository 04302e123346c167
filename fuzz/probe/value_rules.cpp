// The functions that may turn a right value into the one that a kernel used.
#include <numbers>

#include "fuzz/probe/evidence.hpp"
#include "fuzz/probe/points.hpp"

namespace attncheck {
namespace {

using Function = double (*)(double right, double other);

// With `shrinks`, the room is less for a smaller value.
PointRule function_of(Statement how, Function function, const PointValue& other, bool shrinks) {
  return {std::move(how), [=](const Point& point) {
            const double room = point.reading->room, wanted = function(point.right, other(point));
            const double share =
                shrinks && std::abs(wanted) < std::abs(point.right) ? std::abs(wanted / point.right) : 1;
            const double passed_on = std::abs(function(point.right + room, other(point)) - wanted);
            // A steep function of 0 would fit anything.
            const bool is_steep = point.right == 0 && passed_on > 3 * room;
            return point.used() == wanted || (std::isfinite(wanted) && !is_steep &&
                                              std::abs(point.used() - wanted) <= share * room + passed_on);
          }};
}

// The one with which the function comes nearest to the wrong readings. It is linear in that.
double fitted_constant(Function function, std::span<const Point> wrong) {
  LeastSquares fit;
  for (const Point& point : wrong) {
    const double start = function(point.right, 0);
    fit.add(point.used() - start, function(point.right, 1) - start, point.reading->room + 1e-30);
  }
  return fit.multiple();
}

Statement factor_named(double factor) {
  for (const auto& [value, name] :
       {std::pair{std::numbers::log2e, "log2(e)"}, {std::numbers::ln2, "ln(2)"}}) {
    if (std::abs(factor / value - 1) < 0.004) return {"value"_id, name};
  }
  return {"factor"_id, factor};
}

}  // namespace

std::vector<PointRule> value_rules(std::span<const Quantity> pieces, std::span<const Point> wrong) {
  const bool shrinks = pieces.front().room_follows_value;
  constexpr Function kOther = [](double, double y) { return y; },
                     kProduct = [](double x, double y) { return x * y; },
                     kSum = [](double x, double y) { return x + y; },
                     kLeast = [](double x, double y) { return std::min(x, y); },
                     kMost = [](double x, double y) { return std::max(x, y); };
  std::vector<PointRule> rules;
  const auto add = [&](Statement how, Function function, double number = 0) {
    rules.push_back(function_of(
        std::move(how), function, [=](const Point&) { return number; }, shrinks));
  };
  // First, since a limit far below the right values would pass for 0.
  const double size = std::abs(wrong.front().used());
  if (size > 0 &&
      std::ranges::all_of(
          wrong, [&](const Point& point) { return std::abs(std::abs(point.used()) / size - 1) < 0.03; }) &&
      std::ranges::any_of(wrong, [](const Point& point) { return point.used() < 0; }))
    add(
        {"clamped-to"_id, Statement("about"_id, size)},
        [](double x, double y) { return std::clamp(x, -y, y); }, size);
  for (const Index number : {0, 1}) add({"taken-to-be"_id, number}, kOther, static_cast<double>(number));
  add("is-negated"_id, kProduct, -1);
  const std::vector others = others_of(pieces);
  const auto add_with_others = [&](StatementId id, Function function) {
    for (const auto& [name, other] : others) {
      // What is 1 or 2 throughout could be anything.
      const double first = other(wrong.front());
      if ((first != 1 && first != 2) || std::ranges::any_of(wrong, [&, &value = other](const Point& point) {
            return value(point) != first;
          }))
        rules.emplace_back(function_of({id, name}, function, other, shrinks)).is_named = true;
    }
  };
  add_with_others("taken-to-be"_id, kOther);
  add_with_others("multiplied-by"_id, kProduct);
  add_with_others("divided-by"_id, [](double x, double y) { return x / y; });
  add_with_others("too-large-by"_id, kSum);
  add_with_others("too-small-by"_id, [](double x, double y) { return x - y; });
  add_with_others("at-most"_id, kLeast);
  add_with_others("no-less-than"_id, kMost);
  add_with_others("capped-by"_id, [](double x, double y) { return y * std::tanh(x / y); });
  // One right value cannot show a function.
  if (std::ranges::any_of(wrong, [&](const Point& point) { return point.right != wrong.front().right; })) {
    add("is-squared"_id, [](double x, double) { return x * x; });
    add("is-inverted"_id, [](double x, double) { return 1 / x; });
    add({"taken-to-be-its"_id, "square root"}, [](double x, double) { return std::sqrt(x); });
    add({"taken-to-be-its"_id, "absolute value"}, [](double x, double) { return std::abs(x); });
    add({"taken-to-be-its"_id, "exponential"}, [](double x, double) { return std::exp(x); });
    add({"taken-to-be-its"_id, "logarithm"}, [](double x, double) { return std::log(x); });
  }

  const double factor = fitted_constant(kProduct, wrong), more = fitted_constant(kSum, wrong),
               constant = fitted_constant(kOther, wrong);
  add({"multiplied-by"_id, factor_named(factor)}, kProduct, factor);
  add({more > 0 ? "too-large-by"_id : "too-small-by"_id, Statement("about"_id, std::abs(more))}, kSum, more);
  add({"at-most"_id, Statement("about"_id, constant)}, kLeast, constant);
  add({"no-less-than"_id, Statement("about"_id, constant)}, kMost, constant);
  add({"taken-to-be"_id, Statement("about"_id, constant)}, kOther, constant);
  for (const DType stored : {DType::kBf16, DType::kFp16}) {
    rules.push_back({{"has-bits-of"_id, stored == DType::kBf16 ? "BF16" : "FP16"}, [=](const Point& point) {
                       const DType own = pieces[point.piece].extent.c.dtype;
                       const double meant = read_as(stored, own, static_cast<float>(point.used()));
                       return own != stored && own != DType::kFp32 &&
                              std::abs(meant - point.right) <=
                                  point.reading->room + rounding_error(stored, std::abs(meant));
                     }});
  }
  for (const auto& [type, name] : kNarrowTypes) {
    rules.push_back({{"is-rounded-to"_id, name}, [to = type](const Point& point) {
                       const double room = point.reading->room, used = point.used();
                       return round_to(to, static_cast<float>(used)) == used &&
                              used >= round_to(to, static_cast<float>(point.right - room)) &&
                              used <= round_to(to, static_cast<float>(point.right + room));
                     }});
  }
  add({"is-rounded-to"_id, "FP16"},
      [](double x, double) -> double { return round_to(DType::kFp16, static_cast<float>(x)); });
  add({"is-rounded-to"_id, "BF16"},
      [](double x, double) -> double { return round_to(DType::kBf16, static_cast<float>(x)); });
  return rules;
}

}  // namespace attncheck
