#include "fuzz/findings/proposed_entries.hpp"

#include "fuzz/campaign/result.hpp"
#include "fuzz/findings/deduplication.hpp"
#include "fuzz/shrink/neighbours.hpp"
#include "fuzz/tests/support.hpp"

namespace attncheck::testing {
namespace {

// A small plain case, with changes such as "q_view=offset".
Case plain_with(const std::vector<std::string>& changes) {
  Case c = case_of(R"("dtype": "bf16", "q_len": 2, "head_dim": 8, "seed": 1)");
  for (const std::string& change : changes) {
    const Condition condition = parse_condition(change);
    c = with_field(c, *condition.field, condition.spans[0].first);
  }
  return c;
}

Finding finding_on(const Case& c) { return {{c}, {}, {}, c, ""}; }

bool excuses(const Finding& finding, const Case& c) {
  return std::ranges::any_of(finding.known_entries(),
                             [&](const KnownEntry& entry) { return entry.selects(c); });
}

using Changes = std::vector<std::string>;

TEST(ProposedEntries, CoverAnotherFormOfTheTriggerAndNoCaseWithoutIt) {
  const std::vector<std::array<Changes, 3>> shrunk_later_and_innocent{
      {{{"scale=2"}, {"scale=-1"}, {}}},
      {{{"scale=1e-9"}, {"scale=1e-5"}, {"scale=0.125"}}},
      {{{"scale=0"}, {"scale=-2"}, {"scale=3"}}},
      {{{"values=deep"}, {"values=row-levels"}, {}}},
      {{{"window_right=0"}, {"window_left=5"}, {}}},
      {{{"head_dim=33"}, {"v_head_dim=64"}, {"head_dim=32"}}},
      {{{"q_view=far"}, {"q_view=transposed", "k_view=far"}, {"q_view=transposed"}}},
      {{{"q_view=offset", "align=1"}, {"k_view=padded", "align=8"}, {"q_view=offset", "k_view=padded"}}}};
  for (const auto& [shrunk, later, innocent] : shrunk_later_and_innocent) {
    Finding finding = finding_on(plain_with(shrunk));
    finding.count(plain_with(later), {}, finding);
    EXPECT_TRUE(excuses(finding, plain_with(shrunk)) && excuses(finding, plain_with(later))) << shrunk[0];
    EXPECT_FALSE(excuses(finding, plain_with(innocent))) << shrunk[0];
    EXPECT_EQ(finding.unexamined, 0) << shrunk[0];
  }
}

TEST(ProposedEntries, AFailureWithoutTheTriggerIsUnexaminedAndWidensNothing) {
  const std::vector<std::array<Changes, 2>> shrunk_and_later{
      {{{"q_view=offset", "align=1"}, {"q_view=offset"}}},
      {{{"q_view=far"}, {}}},
      {{{"scale=0"}, {"scale=1e-9", "mask=random"}}},
      {{{"scale=-1"}, {"scale=3"}}},
      {{{"causal=true"}, {"mask=random"}}},
      {{{"heads=65536"}, {"batch=65536"}}}};
  for (const auto& [shrunk, later] : shrunk_and_later) {
    Finding finding = finding_on(plain_with(shrunk));
    finding.count(plain_with(later), {}, finding);
    EXPECT_FALSE(excuses(finding, plain_with(later)) || excuses(finding, plain_with({}))) << shrunk[0];
    EXPECT_EQ(finding.unexamined, 1) << shrunk[0];
  }
}

TEST(ProposedEntries, AChoiceThatShrinkingChangedIsListedBothWays) {
  Finding finding = finding_on(plain_with({"values=deep"}));
  finding.original = plain_with({"values=row-levels"});
  ASSERT_EQ(finding.known_entries().size(), 1);
  EXPECT_TRUE(excuses(finding, finding.file.subject) && excuses(finding, finding.original));
  EXPECT_FALSE(excuses(finding, plain_with({"values=normal"})));
}

TEST(ProposedEntries, AnOriginalThatBreaksTheRuleGetsAnEntryOfItsOwn) {
  Finding finding = finding_on(plain_with({"q_len=1"}));
  finding.size_rules = {"q_len<2"};
  finding.original = plain_with({"q_len=33"});
  EXPECT_TRUE(excuses(finding, finding.original) && excuses(finding, finding.file.subject));
  EXPECT_FALSE(excuses(finding, plain_with({"q_len=32"})));
}

TEST(ProposedEntries, ManyTriggersStayApartAndChoicesOfOneFieldComeTogether) {
  const Changes triggers{"causal=true", "softcap=2",   "alibi=random", "mesh=2",      "window_left=3",
                         "batch=9",     "mask=random", "values=deep",  "values=ties", "values=huge"};
  Finding finding = finding_on(plain_with({triggers[0]}));
  for (const std::string& trigger : triggers) finding.count(finding_on(plain_with({trigger})));
  for (const std::string& trigger : triggers) EXPECT_TRUE(excuses(finding, plain_with({trigger}))) << trigger;
  EXPECT_FALSE(excuses(finding, plain_with({})));
  EXPECT_EQ(finding.known_entries().size(), triggers.size() - 2);
}

TEST(ProposedEntries, AJoinedEntryKeepsTheWiderOfTwoLimits) {
  const auto entry = [](const Changes& changes) { return entry_for(plain_with(changes), {}, {}); };
  const KnownEntry both = joined(entry({"q_view=offset", "align=1"}), entry({"k_view=offset", "align=8"}));
  EXPECT_TRUE(both.selects(plain_with({"v_view=offset", "align=8"})));
  EXPECT_FALSE(both.selects(plain_with({"v_view=offset"})));
}

TEST(Misalignment, IsNeitherBroughtInByShrinkingNorTakenForAnotherFault) {
  const Case aligned = plain_with({"q_view=offset"});
  EXPECT_TRUE(std::ranges::none_of(smaller_neighbours(aligned, cpu_scope({})),
                                   [](const Case& c) { return c.align < 16; }));
  const Case misaligned = plain_with({"q_view=offset", "align=1"});
  EXPECT_FALSE(contains(plain_with({"q_view=far"}), misaligned));
  EXPECT_TRUE(contains(plain_with({"k_view=padded", "align=8"}), misaligned));
}

}  // namespace
}  // namespace attncheck::testing
