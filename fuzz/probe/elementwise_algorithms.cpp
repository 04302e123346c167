// A merge and a rotation as kernels write them.
#include <fmt/format.h>

#include "fuzz/probe/edit_search.hpp"

namespace attncheck {
namespace {

// `numbers_at` gives an element's inputs, or none if the algorithm does not apply to it.
template <class Problem, class NumbersAt>
void add_elements(const Relatives<Observed<Problem>>& relatives, size_t output, const NumbersAt& numbers_at,
                  Computation& computation) {
  size_t count = 0;
  for (const auto* pieces : {&relatives.failing, &relatives.passing}) {
    for (const Observed<Problem>& piece : *pieces) {
      const Tensor<float>& got = *each_output(piece.results)[output];
      const PerOutput<Expected> all = expect(piece.problem, piece.results);
      const Expected& expected = *each_output(all)[output];
      for (const ResultElement& element :
           some_elements(count++, output, marks_of(piece.subject, output, got, expected), got, expected)) {
        const std::vector<double> given = numbers_at(piece.problem, element.at);
        if (given.empty()) continue;
        computation.elements.push_back(element);
        Numbering& numbers = computation.numbers.emplace_back();
        for (const double number : given) numbers.push_back({number});
      }
    }
  }
}

}  // namespace

Diagnosis edit_of_merge(const Relatives<MergeEvidence>& relatives) {
  const char* const base = relatives.failing.front().problem.lse_in_base_2 ? "2" : "";
  Computation computation{"", {"lse_a", "lse_b", "out_a", "out_b"}, {{"in-merge"_id}}};
  const auto numbers_at = [](const MergeProblem& p, const Shape& at) {
    const auto& [b, h, t, c] = at;
    // Kernels have a branch for an empty side.
    if (std::isinf(p.lse_a(b, h, t, 0)) || std::isinf(p.lse_b(b, h, t, 0))) return std::vector<double>();
    return std::vector<double>{p.lse_a(b, h, t, 0), p.lse_b(b, h, t, 0), p.out_a(b, h, t, c),
                               p.out_b(b, h, t, c)};
  };
  for (const size_t output : {kOutIndex, kLseIndex}) add_elements(relatives, output, numbers_at, computation);
  std::vector<Computation> computations(2, computation);
  computations[0].text = fmt::format(
      "{{ top = max(lse_a, lse_b); weight_a = exp{0}(lse_a - top); weight_b = exp{0}(lse_b - top); total = "
      "weight_a + weight_b; "
      "lse = top + log{0}(total); weight_a = weight_a / total; weight_b = weight_b / total; out = weight_a * "
      "out_a + weight_b * out_b; }}",
      base);
  computations[1].text = fmt::format(
      "{{ weight_b = 1 / (1 + exp{0}(lse_a - lse_b)); lse = lse_a - log{0}(1 - weight_b); out = out_a + "
      "weight_b * (out_b - out_a); }}",
      base);
  return fitting_edit(computations);
}

Diagnosis edit_of_rotation(const Relatives<RopeQkEvidence>& relatives, size_t output) {
  const bool has_theta = relatives.failing.front().problem.theta.has_value();
  const char* const angles =
      "exponent = 2 * pair / rotary_dim; frequency = 1 / pow(theta, exponent); angle = position * frequency; "
      "cos = cos(angle); sin = sin(angle);";
  const auto [minus, plus] = is_gradient(output) ? std::pair('+', '-') : std::pair('-', '+');
  Computation computation{fmt::format("{{ {} y1 = x1 * cos {} x2 * sin; y2 = x2 * cos {} x1 * sin; }}",
                                      has_theta ? angles : "", minus, plus),
                          {"x1", "x2", "position", "pair", "rotary_dim", "head_dim"},
                          {{"in-rotation"_id}}};
  computation.inputs.insert(computation.inputs.end(),
                            {has_theta ? "theta" : "cos", has_theta ? "head" : "sin"});
  const auto numbers_at = [&](const RopeQkProblem& p, const Shape& at) {
    const auto& [b, h, t, c] = at;
    if (c >= p.rotary_dim) return std::vector<double>();
    const Index pair = p.pairing == Pairing::kSplit ? c % p.pairs() : c / 2, position = p.position(b, t);
    computation.results.push_back(c == p.channel(pair, 0) ? "y1" : "y2");
    const float* const x = (p.*std::ranges::find(kRotated, output, &Rotated::output)->input).row(b, h, t);
    std::vector<double> numbers{x[p.channel(pair, 0)], x[p.channel(pair, 1)]};
    for (const Index number : {position, pair, p.rotary_dim, p.q.columns()})
      numbers.push_back(static_cast<double>(number));
    numbers.push_back(p.theta ? *p.theta : p.cos(b, 0, position, pair));
    numbers.push_back(p.theta ? static_cast<double>(h) : p.sin(b, 0, position, pair));
    return numbers;
  };
  add_elements(relatives, output, numbers_at, computation);
  return fitting_edit({&computation, 1});
}

}  // namespace attncheck
