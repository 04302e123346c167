#include "fuzz/isolate/strides.hpp"

#include <set>

#include "fuzz/case/operation.hpp"
#include "fuzz/case/views.hpp"
#include "fuzz/generate/generator.hpp"
#include "fuzz/tests/support.hpp"
#include "reports/wording/wording.hpp"

namespace attncheck::testing {
namespace {

TEST(StrideCause, SaysLessButNothingFalseWhereverItsTrialsRunOut) {
  const Case failing = case_of(
      R"("dtype": "bf16", "heads": 2, "q_len": 4, "head_dim": 8, "k_view": "broadcast-heads", "seed": 1)");
  const Declaration declaration = cpu_scope().declaration;
  std::set<std::string> said;
  for (int trials = 0; trials < 100; ++trials) {
    int left = trials;
    said.insert(sentence_of(stride_cause(failing, declaration, [&](const Case& c) -> std::optional<Trial> {
      const bool fails = c.k_view == View::kBroadcastHeads;
      return left-- > 0 ? std::optional(Trial{fails, fails}) : std::nullopt;
    })));
  }
  EXPECT_EQ(
      said,
      (std::set<std::string>{
          "", "It fails just where k has a head stride of 0, as when that is not taken for a broadcast.",
          "The kernel mishandles the strides or the alignment of k."}));
}

Shape strides_of(const Case& c, std::string_view name) {
  const Operand& tensor = *std::ranges::find(operation_of(c.op).operands(), name, &Operand::name);
  return geometry_of(tensor.shape_in(c), 2, tensor.view_in(c), c.layout, c.align).stride;
}

// What is said of a kernel that fails where `is_wrong` holds.
std::string cause_of(const std::string& fields, const std::function<bool(const Case&)>& is_wrong) {
  const Case failing = case_of(R"("batch": 2, "heads": 2, "q_len": 4, "head_dim": 8, )" + fields);
  EXPECT_TRUE(is_wrong(failing)) << fields;
  return sentence_of(stride_cause(failing, cpu_scope().declaration, [&](const Case& c) {
    return contradiction(c) == nullptr ? std::optional(Trial{is_wrong(c), is_wrong(c)}) : std::nullopt;
  }));
}

std::function<bool(const Case&)> differ(const std::string& one, const std::string& other) {
  return [=](const Case& c) { return strides_of(c, one) != strides_of(c, other); };
}

TEST(StrideCause, NamesAnyTwoOutputsThatShareTheirStrides) {
  const std::map<std::string, std::vector<std::string>> outputs{{"attention", {"out", "dq", "dk", "dv"}},
                                                                {"rope-qk", {"q_out", "k_out", "dq", "dk"}}};
  for (const auto& [op, names] : outputs) {
    for (size_t second = 1; second < names.size(); ++second) {
      const std::string fields = fmt::format(
          R"("op": "{}", "backward": true, "out_view": "padded", "dense_{}": true)", op, names[second]);
      for (size_t first = 0; first < second; ++first) {
        EXPECT_EQ(
            cause_of(fields, differ(names[first], names[second])),
            fmt::format(
                "It fails on the same views as a kernel that uses one set of strides for both {} and {}.",
                names[first], names[second]));
      }
    }
  }
}

TEST(StrideCause, NamesTheGradientThatHasItsInputsStrides) {
  for (const char* view : {"k_view", "out_view"}) {
    EXPECT_EQ(cause_of(fmt::format(R"("backward": true, "{}": "padded")", view), differ("k", "dk")),
              "It fails on the same views as a kernel that uses one set of strides for both k and dk.");
  }
}

TEST(StrideCause, DoesNotBlameSharedStridesForAnOverflowBesideThem) {
  const auto is_wrong = [](const Case& c) { return c.do_view == View::kFar || differ("q", "do")(c); };
  EXPECT_EQ(cause_of(R"("backward": true, "do_view": "far")", is_wrong).find("one set of strides"),
            std::string::npos);
}

TEST(StrideCause, NamesNoPairWhenOneDenseOutputPassesForAll) {
  const auto is_wrong = [](const Case& c) {
    return c.dense_dq && (differ("dq", "dk")(c) || differ("dq", "dv")(c));
  };
  EXPECT_EQ(cause_of(R"("backward": true, "out_view": "padded", "dense_dq": true)", is_wrong),
            "The kernel takes all its outputs to be laid out alike.");
}

TEST(StrideCause, NamesAStrideThatIsDerivedFromTheNextAxis) {
  const auto gap = [](const Case& c, int axis) {
    const Shape strides = strides_of(c, "k");
    return strides[axis] - (axis == 0 ? c.kv_heads : c.kv_len) * strides[axis + 1];
  };
  EXPECT_EQ(cause_of(R"("k_view": "transposed")", [&](const Case& c) { return gap(c, 0) != 0; }),
            "It fails on the same views as a kernel that takes the batch stride of k to be the heads times "
            "the head stride.");
  EXPECT_EQ(cause_of(R"("k_view": "transposed")", [&](const Case& c) { return gap(c, 1) != 0; }),
            "It fails on the same views as a kernel that takes the head stride of k to be the length times "
            "the row stride.");
  EXPECT_EQ(cause_of(R"("k_view": "sliced")", [&](const Case& c) { return gap(c, 1) > 0; }),
            "It fails on the same views as a kernel that takes the head stride of k to be the length times "
            "the row stride, where it is larger.");
}

TEST(Outputs, AGateGivesEachAViewThatAnotherLacks) {
  for (const char* kernel : {"cpu", "cpu-rope-qk"}) {
    Scope scope{load_plugin(built_in("cpu", kernel)).declaration, {}};
    std::map<std::string, int> counts;
    for (uint64_t index = 0; index < 3000; ++index) {
      const Case c = generate_case(scope, 0, index).value();
      ASSERT_EQ(c, canonical(c)) << describe(c);
      if (!c.backward || !c.with_k) continue;
      for (const Operand& one : operation_of(c.op).operands()) {
        for (const Operand& other : operation_of(c.op).operands()) {
          if (&one == &other || one.stays_dense == nullptr || other.stays_dense == nullptr) continue;
          counts[fmt::format("{} but not {}", one.name, other.name)] +=
              one.view_in(c) != View::kDense && other.view_in(c) == View::kDense;
        }
      }
    }
    EXPECT_EQ(counts.size(), 12U) << kernel;
    for (const auto& [pair, count] : counts) EXPECT_GE(count, 10) << kernel << ": " << pair;
  }
}

TEST(StrideCause, IsNotMisledByAnotherFaultOfAddresses) {
  const auto cause_of = [](View view, bool (*is_wrong)(View)) {
    Case failing = case_of(R"("dtype": "bf16", "batch": 2, "heads": 2, "q_len": 4, "head_dim": 8)");
    failing.q_view = view;
    return stride_cause(canonical(failing), cpu_scope().declaration, [=](const Case& c) {
      const bool is_misaligned = c.align < 16 && (c.q_view == View::kOffset || c.q_view == View::kPadded);
      const bool fails = is_misaligned || is_wrong(c.q_view);
      return std::optional(Trial{fails, fails});
    });
  };
  EXPECT_EQ(sentence_of(cause_of(View::kBroadcastHeads, is_broadcast)),
            "It fails just where q has a head stride of 0, as when that is not taken for a broadcast.");
  EXPECT_TRUE(cause_of(View::kFar, [](View view) { return view == View::kFar; }).is("offset-overflows"_id));
}

}  // namespace
}  // namespace attncheck::testing
