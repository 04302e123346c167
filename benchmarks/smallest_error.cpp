// Finds the smallest error that is caught in a sum of each length, in BF16.
//
//     cmake --build build --target smallest_error && build/smallest_error
//
// The wrong results are exact but for that error and their final rounding.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <ranges>

#include "fuzz/generate/generator.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/judge/judge.hpp"
#include "fuzz/runner/plugin.hpp"
#include "reference/exact.hpp"
#include "reference/probable.hpp"

namespace attncheck {
namespace {

constexpr size_t kOut = 0, kDq = 2, kDk = 3, kDv = 4;
constexpr int kGeneratedCases = 32;
constexpr Index kShortSide = 16;

// Errors are tried in steps of 2^(1/4) from 0.1%, and dropped keys in powers of two.
constexpr int kSteps = 40;
double error_at(int step) { return 0.001 * std::exp2(step / 4.0); }

Tensor<float> rounded(const Tensor<double>& exact, double factor = 1) {
  Tensor<float> result(exact.shape());
  std::ranges::transform(exact.values(), result.values().begin(),
                         [&](double value) { return static_cast<float>(value * factor); });
  round_in_place(DType::kBf16, result.values());
  return result;
}

// One problem, judged as a gate does or as assert_attention does.
class Trial {
 public:
  Trial(const Case& c, bool probable)
      : problem_(build_attention(c)), expected_(expect(problem_, {})), probable_(probable) {}

  bool catches_factor(size_t output, int step) const {
    Results results{rounded(expected_.out.exact), {}, {}, {}, {}};
    *each_output(results)[output] = rounded(each_output(expected_)[output]->exact, 1 + error_at(step));
    return catches(results);
  }

  // They start a third of the way along, at no edge.
  bool catches_dropped_keys(Index count) const {
    AttentionProblem other = problem_;
    other.d_out = {};
    if (other.mask.empty()) other.mask = Tensor<uint8_t>({1, 1, other.q.rows(), other.k.rows()}, 1);
    for_each_row(other.mask.shape(), [&](Index b, Index h, Index i) {
      std::fill_n(other.mask.row(b, h, i) + other.k.rows() / 3, count, 0);
    });
    return catches({rounded(exact_attention(other).out), {}, {}, {}, {}});
  }

 private:
  bool catches(const Results& results) const {
    if (!probable_) return judge_attention(problem_, expected_, results).failed();
    PerOutput<Expected> narrowed = expected_;
    narrow_to_probable(problem_, {}, results, narrowed);
    return judge_attention(problem_, narrowed, results).failed();
  }

  AttentionProblem problem_;
  PerOutput<Expected> expected_;
  bool probable_;
};

// Lowers `least` to the first step that is caught.
template <class Caught>
void lower(int& least, const Caught& caught) {
  if (least == 0 || !caught(least - 1)) return;
  const auto steps = std::views::iota(0, least - 1);
  least = static_cast<int>(std::ranges::partition_point(steps, std::not_fn(caught)) - steps.begin());
}

// O and dQ are sums over the keys, and dK and dV over the queries.
std::vector<Case> cases_of(Index length, bool over_keys, bool probable) {
  if (probable) {
    Case c;
    c.backward = true;
    c.head_dim = c.v_head_dim = 128;
    c.q_len = over_keys ? kShortSide : length;
    c.kv_len = over_keys ? length : kShortSide;
    return {c};
  }
  const Scope scope{load_plugin({ATTNCHECK_PLUGINS "cpu.so", ""}).declaration,
                    parse_conditions({"op=attention", "dtype=bf16", "backward=true", "mesh=1", "batch=1",
                                      "heads=1..2", "head_dim=1..128", "v_head_dim=1..128",
                                      fmt::format("{}={}", over_keys ? "kv_len" : "q_len", length),
                                      fmt::format("{}=1..{}", over_keys ? "q_len" : "kv_len", kShortSide)})};
  std::vector<Case> cases;
  for (uint64_t index = 0; cases.size() < kGeneratedCases; ++index) {
    const std::optional<Case> c = generate_case(scope, 1, index);
    if (c && judged_row_count(*c) == c->q_len) cases.push_back(*c);
  }
  return cases;
}

void print_row(Index length, bool probable) {
  std::array<int, kOutputNames.size()> least{};
  least.fill(kSteps);
  const int too_many = std::countr_zero(static_cast<uint64_t>(length));
  int dropped = too_many;
  for (const bool over_keys : {true, false}) {
    for (const Case& c : cases_of(length, over_keys, probable)) {
      const Trial trial(c, probable);
      for (const size_t output : over_keys ? std::array{kOut, kDq} : std::array{kDk, kDv})
        lower(least[output], [&](int step) { return trial.catches_factor(output, step); });
      if (over_keys) lower(dropped, [&](int step) { return trial.catches_dropped_keys(Index{1} << step); });
    }
  }
  std::vector<std::string> cells{dropped == too_many ? "none" : std::to_string(1 << dropped)};
  for (const size_t output : {kOut, kDq, kDk, kDv})
    cells.push_back(least[output] == kSteps ? "none" : fmt::format("{:.2g}%", 100 * error_at(least[output])));
  fmt::print("| {} | {} | {} |\n", probable ? "`assert_attention`" : "a gate", length,
             fmt::join(cells, " | "));
  std::fflush(stdout);
}

}  // namespace
}  // namespace attncheck

int main() try {
  fmt::print("| Judged by | Length | Dropped keys | O | dQ | dK | dV |\n|---|--:|--:|--:|--:|--:|--:|\n");
  for (const bool probable : {false, true}) {
    for (const attncheck::Index length : {128, 1024, 8192, 32768, 131072})
      attncheck::print_row(length, probable);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
