#include "fuzz/isolate/strides.hpp"

#include <set>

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
  EXPECT_EQ(said, (std::set<std::string>{"", "A head stride of 0 in k is not taken for a broadcast.",
                                         "The kernel mishandles the strides or the alignment of k."}));
}

}  // namespace
}  // namespace attncheck::testing
