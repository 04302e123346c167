// Tries each value of a convention on the cases that tell them apart, under the widest precision.
#include "fuzz/case/feature.hpp"
#include "fuzz/case/redeclaration.hpp"
#include "fuzz/findings/deduplication.hpp"
#include "tools/probe/sample.hpp"

namespace attncheck {
namespace {

constexpr uint64_t kCasesToChooseFrom = 500;
constexpr size_t kCasesOfEachKind = 6;

struct Question {
  std::string_view convention;
  std::string_view last_resort{};  // the value that asks less of the kernel than the others
  // A feature that has conventions of its own, which are asked later, could change the answer.
  bool comes_before_features = false;
};

// Each is asked with the answers to those before it.
std::vector<Question> questions() {
  std::vector<Question> list{{"layout"},
                             {"causal_align"},
                             {"empty_rows", "never", true},
                             {"lse_base", {}, true},
                             {"empty_lse", "any", true}};
  for (const Feature* feature : features()) {
    for (const FeatureConvention& convention : feature->conventions()) list.push_back({convention.name});
  }
  list.insert(list.end(), {{"pairing"}, {"rounding", "any"}});
  return list;
}

std::vector<TellingCases> kinds_that_tell(std::string_view convention) {
  std::vector<TellingCases> kinds{{"layout", {"kv_len>1", "heads>1"}},
                                  {"layout", {"kv_len>1", "heads=1"}},
                                  {"empty_rows", {"empty_rows=true"}},
                                  {"lse_base", {"return_lse=true", "kv_len>2"}},
                                  {"empty_lse", {"return_lse=true", "empty_rows=true"}},
                                  {"pairing", {"head_dim>2"}},
                                  {"rounding", {"dtype!=fp32", "head_dim>8"}},
                                  {"rounding", {"dtype=fp32", "head_dim>8"}}};
  for (const Feature* feature : features())
    std::ranges::move(feature->telling_cases(), std::back_inserter(kinds));
  std::erase_if(kinds, [=](const TellingCases& kind) { return kind.convention != convention; });
  return kinds;
}

Case without_feature_conventions(Case c) {
  for (const Feature* feature : features()) {
    if (!feature->conventions().empty()) feature->turn_off(c);
  }
  return canonical(c);
}

struct Count {
  Index passed = 0, failed = 0;
};

class ConventionFinder {
 public:
  ConventionFinder(const Plan& plan, Worker& worker)
      : worker_(worker), scope_{worker.declaration(), plan.where} {
    const Declaration with_empty_rows = redeclared(scope_.declaration, "empty_rows=zero");
    for (uint64_t index = 0; index < kCasesToChooseFrom; ++index) {
      if (const std::optional<Case> c = small_case(plan, with_empty_rows, index)) cases_.push_back(*c);
    }
    // The plainest are the least likely to meet a fault.
    std::ranges::stable_sort(cases_, {}, intricacy);
  }

  std::vector<std::string> run() {
    // Until they have been measured, these must fail no case.
    known_ = joined_arguments(widest_arguments(), "empty_rows=never, empty_lse=any");
    std::vector<std::string> found;
    for (const Question& question : questions()) {
      const Convention& convention =
          *std::ranges::find(declarable_conventions(), question.convention, &Convention::name);
      const std::optional<size_t> declared = convention.get(scope_.declaration);
      // A C kernel is told its strides, and a sharded one's ranks keep the layout that they loaded.
      const bool is_fixed = question.convention == "layout" &&
                            (!scope_.declaration.in_python || scope_.declaration.processes > 1);
      const std::optional<size_t> value =
          declared && !is_fixed ? answer(question, convention, *declared) : std::nullopt;
      if (!value) continue;
      found.push_back(convention.argument(*value));
      known_ = joined_arguments(known_, found.back());
    }
    return found;
  }

 private:
  // In the forward pass, on values that any precision holds.
  std::vector<Case> telling_cases(const Question& question) const {
    const bool of_rope = question.convention == "pairing" || question.convention == "rounding";
    const Declaration declaration = redeclared(scope_.declaration, known_);
    std::vector<Case> chosen;
    for (const TellingCases& kind : kinds_that_tell(question.convention)) {
      const Scope wanted{{}, parse_conditions(kind.conditions)};
      const bool about_lse = std::ranges::count(kind.conditions, "return_lse=true") > 0;
      const size_t end = chosen.size() + kCasesOfEachKind;
      for (Case c : cases_) {
        if (chosen.size() == end) break;
        if (of_rope ? !field_named(question.convention).applies_to(c.op) : c.op != Op::kAttention) continue;
        if (question.comes_before_features) c = without_feature_conventions(c);
        if (!of_rope) {
          c.values = Values::kReadback;
          if (kind.of_fewest_keys) {
            c.q_len = declaration.attention.q_lengths.at_least(1).value_or(c.q_len);
            c.kv_len = declaration.attention.kv_lengths.at_least(c.q_len).value_or(c.kv_len);
          }
          c.masked_keys = MaskedKeys::kPlain;
          c.backward = false;
          c.return_lse = c.return_lse && about_lse;
        }
        c = conforming_to(declaration, c);
        if (contradiction(c) == nullptr && wanted.selects(c) && scope_.selects(c)) chosen.push_back(c);
      }
    }
    return chosen;
  }

  Count count_under(const std::string& argument, const std::vector<Case>& cases) {
    const std::string arguments = joined_arguments(known_, argument);
    const Declaration declaration = redeclared(scope_.declaration, arguments);
    Count count;
    for (const Case& given : cases) {
      const Case c = conforming_to(declaration, given);
      if (hung_ || contradiction(c) != nullptr) continue;
      const Verdict verdict = worker_.check({c, {.redeclared = arguments}});
      count.passed += verdict.outcome == Outcome::kPass ? 1 : 0;
      count.failed += verdict.failed() ? 1 : 0;
      hung_ = verdict.failed() && verdict.failure == Failure::kHang;
    }
    return count;
  }

  std::optional<size_t> answer(const Question& question, const Convention& convention, size_t declared) {
    const std::vector<Case> cases = telling_cases(question);
    const auto last_resort = static_cast<size_t>(std::ranges::find(convention.values, question.last_resort) -
                                                 convention.values.begin());
    std::vector<size_t> order;
    for (size_t value = 0; value < convention.values.size(); ++value) {
      if (value != last_resort) order.insert(value == declared ? order.begin() : order.end(), value);
    }

    std::map<size_t, Count> counts;
    for (const size_t value : order) {
      const Count count = counts[value] = count_under(convention.argument(value), cases);
      if (count.failed == 0 && count.passed > 0) return value;
    }
    std::erase_if(order, [&](size_t value) { return counts[value].passed + counts[value].failed == 0; });
    if (order.empty()) return std::nullopt;
    const size_t best = std::ranges::min(
        order, {}, [&](size_t value) { return counts[value].failed - counts[value].passed; });
    if (declared == last_resort) return declared;
    // A kernel that gets some empty rows right means to take them, so the others are a fault.
    if (question.last_resort == "never" && counts[best].passed == 0) return last_resort;
    if (question.last_resort == "any" && count_under(convention.argument(last_resort), cases).failed == 0)
      return last_resort;
    // A fault spoils some cases under any value.
    return 2 * counts[best].failed < counts[declared].failed ? best : declared;
  }

  Worker& worker_;
  Scope scope_;
  std::vector<Case> cases_;
  std::string known_;
  bool hung_ = false;
};

}  // namespace

std::vector<std::string> measure_conventions(const Plan& plan, Worker& worker) {
  return ConventionFinder(plan, worker).run();
}

}  // namespace attncheck
