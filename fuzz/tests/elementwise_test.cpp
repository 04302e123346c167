// The cases of RoPE on Q and K, and of merges: their input bits, and what the generators reach.
#include "fuzz/inputs/elementwise.hpp"

#include <fmt/format.h>

#include <fstream>
#include <set>

#include "fuzz/case/operation.hpp"
#include "fuzz/generate/generator.hpp"
#include "fuzz/tests/support.hpp"
#include "reference/parallel.hpp"

namespace attncheck::testing {
namespace {

template <class Problem>
std::string digest_of_operands(Op op, const Problem& problem) {
  uint64_t digest = 0xcbf29ce484222325ULL;
  for (const Operand& operand : operation_of(op).operands()) {
    if (operand.output) continue;
    const OperandValues values = operand.get(&problem);
    const size_t size = values.type == DType::kInt64 ? sizeof(int64_t) : sizeof(float);
    for (const uint8_t byte :
         std::span(static_cast<const uint8_t*>(values.data), size * element_count(values.shape)))
      digest = (digest ^ byte) * 0x100000001b3ULL;
  }
  return fmt::format("{:016x}", digest);
}

// Each line is a case whose note is the digest of its inputs. Lines may be added, but never changed.
std::vector<CaseFile> saved_elementwise_cases() {
  std::vector<CaseFile> files;
  std::ifstream lines(ATTNCHECK_SOURCE_DIR "/fuzz/tests/saved_elementwise_cases.jsonl");
  for (std::string line; std::getline(lines, line);) files.push_back(parse_case_file(line));
  return files;
}

// As "field=value": the operation's choices and flags that none of the cases has.
std::set<std::string> choices_missing_from(const std::vector<Case>& cases, Op op) {
  std::set<std::string> missing;
  for (const Field& field : case_fields()) {
    // Most ways to prime change an option of attention, and none changes the case's own inputs.
    if (!field.applies_to(op) || field.name == "op" || field.name == "primed_by") continue;
    std::set<std::string> left(field.choices.begin(), field.choices.end());
    if (std::holds_alternative<bool>(field.get(Case()))) left = {"false", "true"};
    for (const Case& c : cases) {
      if (c.op == op && field.matters(c)) left.erase(to_text(field.get(c)));
    }
    // Attention has further families.
    std::erase_if(left, [&](const std::string& choice) {
      Case c;
      if (field.name == "values") field.assign(c, choice);
      return !has_elementwise_values(c);
    });
    for (const std::string& choice : left) missing.insert(fmt::format("{}={}", field.name, choice));
  }
  return missing;
}

// No case of the operation can have these.
std::set<std::string> impossible_choices(Op op) {
  std::set<std::string> choices;
  for (const std::string_view view : field_named("out_view").choices) {
    if (view.starts_with("broadcast")) choices.insert(fmt::format("out_view={}", view));
  }
  if (op == Op::kMerge) choices.insert({"rounding=bf16-ordered", "rounding=eager"});
  return choices;
}

TEST(Elementwise, SavedCasesKeepTheirBits) {
  for (const CaseFile& file : saved_elementwise_cases()) {
    const Case& c = file.subject;
    for (const int threads : {1, 3}) {
      const ThreadAllowance allowance(threads);
      EXPECT_EQ(c.op == Op::kMerge ? digest_of_operands(c.op, build_merge(c))
                                   : digest_of_operands(c.op, build_rope_qk(c)),
                file.note)
          << describe(c) << ", threads " << threads;
    }
  }
}

TEST(Elementwise, EachChoiceIsPinned) {
  std::vector<Case> cases;
  for (const CaseFile& file : saved_elementwise_cases()) cases.push_back(file.subject);
  for (const Op op : {Op::kRopeQk, Op::kMerge})
    EXPECT_EQ(choices_missing_from(cases, op), impossible_choices(op));
}

std::vector<Case> generated_for(const Declaration& declaration) {
  std::vector<Case> cases;
  cases.reserve(3000);
  for (uint64_t index = 0; index < 3000; ++index)
    cases.push_back(generate_case({declaration, {}}, 0, index).value());
  return cases;
}

TEST(Elementwise, AGateOfRopeReachesEachChoiceAndHighPositions) {
  const Declaration declaration = load_plugin(built_in("cpu", "cpu-rope-qk")).declaration;
  const std::vector<Case> cases = generated_for(declaration);
  EXPECT_EQ(choices_missing_from(cases, Op::kRopeQk), impossible_choices(Op::kRopeQk));
  for (const bool own_angles : {false, true}) {
    EXPECT_TRUE(std::ranges::any_of(cases, [&](const Case& c) {
      return (c.angles == Angles::kOwn) == own_angles && c.max_position > (own_angles ? 1 << 21 : 1 << 17);
    })) << own_angles;
  }
}

TEST(Elementwise, GatesOfMergesReachEachChoice) {
  Declaration declaration = load_plugin(built_in("cpu", "cpu-merge")).declaration;
  std::vector<Case> cases = generated_for(declaration);
  declaration.merge.lse_base = static_cast<uint32_t>(LseBase::kTwo);
  declaration.merge.roundings = ATTNCHECK_ROUNDING_ANY;
  cases.push_back(generate_case({declaration, {}}, 0, 0).value());
  EXPECT_EQ(choices_missing_from(cases, Op::kMerge), impossible_choices(Op::kMerge));
}

}  // namespace
}  // namespace attncheck::testing
