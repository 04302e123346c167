#include "fuzz/probe/edits.hpp"

namespace attncheck {
namespace {

using VisitCode = std::function<void(const Code&)>;

bool are_confusable(const Operator& one, const Operator& other) {
  constexpr auto kPairs = std::to_array<std::array<std::string_view, 2>>({{"+", "-"},
                                                                          {"*", "/"},
                                                                          {"+", "*"},
                                                                          {"min", "max"},
                                                                          {"floor", "ceil"},
                                                                          {"exp", "exp2"},
                                                                          {"log", "log2"},
                                                                          {"cos", "sin"},
                                                                          {"sum", "largest"},
                                                                          {"abs", "-"},
                                                                          {"sqrt", "square"}});
  return Symbol{&one}.operands() == Symbol{&other}.operands() &&
         std::ranges::any_of(kPairs, [&](const auto& pair) {
           return std::ranges::is_permutation(pair,
                                              std::array<std::string_view, 2>{one.symbol, other.symbol});
         });
}

// Each edit is made in one copy of the code, and undone after its visit.
class Editor {
 public:
  Editor(const Algorithm& algorithm, Code code, VisitCode visit, Plausibility is_plausible = {})
      : algorithm_(algorithm),
        code_(std::move(code)),
        visit_(std::move(visit)),
        is_plausible_(std::move(is_plausible)) {}

  void omit() {
    for (size_t line = 0; line < code_.size(); ++line) {
      if (!code_[line].value.empty()) visit_(without(line));
    }
    for_each_part([&](const Part& part) {
      if (part.top().operands() > 0) put(part, part.right());
      if (part.top().operands() > 1) put(part, part.left());
    });
  }

  void mistake_operators() {
    for_each_part([&](const Part& part) {
      if (part.top().op == nullptr) return;
      for (const Operator& op : algorithm_operators()) {
        if (are_confusable(op, *part.top().op)) put(part, joined({part.left(), part.right()}, &op));
      }
      if (part.top().operands() == 2 && !part.top().op->is_symmetric)
        put(part, joined({part.right(), part.left()}, part.top().op));
    });
  }

  void mistake_variables(bool for_operations) {
    for_each_part([&](const Part& part) {
      for (size_t other = 0; other < algorithm_.variables() && (part.top().op != nullptr) == for_operations;
           ++other)
        put(part, Expression{{nullptr, other}});
    });
  }

  // A habit shows in every line, and two names that are taken for each other in both places.
  void mistake_throughout() {
    std::vector<Symbol> used;
    for (const Assignment& assignment : code_) {
      std::ranges::copy_if(assignment.value, std::back_inserter(used),
                           [&](const Symbol& symbol) { return std::ranges::count(used, symbol) == 0; });
    }
    std::vector<Symbol> others;
    others.reserve(algorithm_.variables());
    for (size_t variable = 0; variable < algorithm_.variables(); ++variable)
      others.push_back({nullptr, variable});
    for (const Operator& op : algorithm_operators()) others.push_back({&op});
    for (const Symbol& one : used) {
      for (const Symbol& other : others) {
        for (const bool in_turn : {false, true}) {
          const bool has_number =
              one.op == nullptr && std::min(one.variable, other.variable) <= algorithm_.variable_named("2");
          if (one.operands() != other.operands() || one == other || has_number ||
              (one.op != nullptr && !are_confusable(*one.op, *other.op)))
            continue;
          Code edited = code_;
          for (Assignment& assignment : edited) {
            for (Symbol& symbol : assignment.value)
              symbol = symbol == one ? other : in_turn && symbol == other ? one : symbol;
          }
          visit_(edited);
        }
      }
    }
  }

  void misplace_lines(bool repeats) {
    for (size_t line = 0; line < code_.size() && !is_plausible_; ++line) {
      const Code rest = repeats ? code_ : without(line);
      for (size_t place = 0; place <= rest.size() && !code_[line].value.empty(); ++place) {
        Code edited = rest;
        edited.insert(edited.begin() + static_cast<ptrdiff_t>(place), code_[line]);
        visit_(edited);
      }
    }
  }

  void add_operations() {
    // Nobody writes these by a slip, but they give zeros and ones as many a mistake does.
    const auto is_far_fetched = [](const Operator& op) {
      return std::ranges::count(std::initializer_list<std::string_view>{"floor", "ceil", "cos", "sin"},
                                op.symbol) > 0;
    };
    for_each_part([&](const Part& part) {
      for (const Operator& op : algorithm_operators()) {
        if (is_far_fetched(op)) continue;
        if (op.form == Operator::Form::kFunction) put(part, joined({part.whole}, &op));
        for (size_t other = 0; other < algorithm_.variables() && op.form != Operator::Form::kFunction;
             ++other) {
          const Expression operand{{nullptr, other}};
          if (&op == operator_named("fmod", 2) && other != algorithm_.variable_named("two_pi")) continue;
          put(part, joined({part.whole, operand}, &op));
          if (op.form < Operator::Form::kCall && !op.is_symmetric && algorithm_.is_fixed_number(other))
            put(part, joined({operand, part.whole}, &op));
        }
      }
    });
  }

  // A factor or a term is applied at another step.
  void move_factors() {
    for_each_part([&](const Part& part) {
      if (part.top().operands() < 2) return;
      for (const bool is_right : {true, false}) {
        if (!is_right && !part.top().op->is_symmetric) continue;
        const auto add_elsewhere = [&](const Code& rest) {
          Editor(algorithm_, rest, visit_)
              .apply_anywhere(is_right ? part.right() : part.left(), part.top().op);
        };
        Editor(algorithm_, code_, add_elsewhere).put(part, is_right ? part.left() : part.right());
      }
    });
  }

  void add_two_factors() {
    const Operator *const times = operator_named("*", 2), *const over = operator_named("/", 2);
    const size_t first = algorithm_.variable_named("2");
    for (size_t one = first; one < algorithm_.variables(); ++one) {
      for (size_t other = first; other < algorithm_.variables() && algorithm_.is_fixed_number(one); ++other) {
        if (!algorithm_.is_fixed_number(other)) continue;
        if (one != other) apply_anywhere(Expression{{nullptr, one}, {nullptr, other}, {over}}, times);
        for (const Operator* op : {times, over}) {
          if (one <= other) apply_anywhere(Expression{{nullptr, one}, {nullptr, other}, {times}}, op);
        }
      }
    }
  }

 private:
  // An operator with its operands, or a variable.
  struct Part {
    size_t line, first;
    Symbols whole;
    size_t right_start;

    const Symbol& top() const { return whole.back(); }
    Symbols left() const { return whole.first(right_start); }
    Symbols right() const { return whole.subspan(right_start, whole.size() - 1 - right_start); }
  };

  static Expression joined(std::initializer_list<Symbols> operands, const Operator* op) {
    Expression whole;
    for (const Symbols operand : operands) whole.insert(whole.end(), operand.begin(), operand.end());
    whole.push_back({op});
    return whole;
  }

  Code without(size_t line) const {
    Code rest = code_;
    rest.erase(rest.begin() + static_cast<ptrdiff_t>(line));
    return rest;
  }

  // A slip in a late line has the fewest other effects, and so is the plainest.
  void for_each_part(const std::function<void(const Part&)>& visit) const {
    for (size_t line = code_.size(); line-- > 0;) {
      const Expression value = code_[line].value;
      for (size_t last = value.size(); last-- > 0;) {
        const size_t first = start_of(value, last);
        visit({line, first, std::span(value).subspan(first, last + 1 - first),
               first < last ? start_of(value, last - 1) - first : 0});
      }
    }
  }

  void put(const Part& part, Symbols instead) {
    if (is_plausible_ && !is_plausible_(algorithm_, part.whole, instead)) return;
    Expression& value = code_[part.line].value;
    const Expression before = value;
    const auto first = value.begin() + static_cast<ptrdiff_t>(part.first);
    value.insert(value.erase(first, first + std::ssize(part.whole)), instead.begin(), instead.end());
    visit_(code_);
    value = before;
  }

  void apply_anywhere(Symbols operand, const Operator* op) {
    for_each_part([&](const Part& part) { put(part, joined({part.whole, operand}, op)); });
  }

  const Algorithm& algorithm_;
  Code code_;
  VisitCode visit_;
  Plausibility is_plausible_;
};

bool is_in_loop(const Code& code, Code::const_iterator line) {
  return std::count(code.begin(), line, Assignment{}) == 1;
}

// Of a line that stands there.
Statement place_of_line(const Algorithm& algorithm, const Code& code, Code::const_iterator line) {
  const StatementId part = is_in_loop(code, line)                              ? "in-the-loop"_id
                           : std::count(code.begin(), line, Assignment{}) == 0 ? "before-the-loop"_id
                                                                               : "after-the-loop"_id;
  const bool has_loop = algorithm.code().front() != Assignment{} || algorithm.code().back() != Assignment{};
  const Statement where = has_loop ? Statement(part) : Statement();
  const bool follows = line != code.begin() && !line[-1].value.empty();
  return {"together"_id, follows && where ? Statements{where, {"after-line"_id, algorithm.text_of(line[-1])}}
                         : follows        ? Statements{{"after-line"_id, algorithm.text_of(line[-1])}}
                                          : Statements{where}};
}

}  // namespace

void for_each_edit(const Algorithm& algorithm, Slip slip, const Plausibility& is_plausible,
                   const VisitCode& visit) {
  Editor editor(algorithm, algorithm.code(), visit, is_plausible);
  switch (slip) {
    case Slip::kOmitted: return editor.omit();
    case Slip::kMistaken:
      editor.mistake_operators();
      editor.mistake_variables(false);
      return editor.misplace_lines(false);
    case Slip::kAdded:
      editor.misplace_lines(true);
      editor.mistake_throughout();
      editor.mistake_variables(true);
      return editor.add_operations();
    case Slip::kMovedFactor: return editor.move_factors();
    case Slip::kTwofold:
      editor.add_two_factors();
      Editor(algorithm, algorithm.code(), [&](const Code& shorter) {
        Editor second(algorithm, shorter, visit);
        second.omit();
        second.mistake_operators();
      }).omit();
  }
}

Statement edit_in(const Algorithm& algorithm, const Code& edited) {
  const Code& right = algorithm.code();
  const auto [own, other] = std::ranges::mismatch(right, edited);
  if (edited.size() > right.size())
    return {"line-repeated"_id, algorithm.text_of(*other), place_of_line(algorithm, edited, other)};
  if (std::ranges::is_permutation(right, edited)) {
    // It has moved down, or another has moved up to its place.
    const auto later = std::find(other, edited.end(), *own);
    const bool moved_down = !own->value.empty() && std::equal(other, later, own + 1);
    const auto moved = moved_down ? later : other;
    return {"line-moved"_id, algorithm.text_of(*moved), place_of_line(algorithm, edited, moved)};
  }
  Statements changes;
  size_t lacking = right.size() - edited.size();
  for (auto line = own, now = other; line != right.end(); ++line) {
    if (lacking > 0 && (now == edited.end() || now->target != line->target ||
                        std::find(line + 1, right.end(), *now) == line + 1)) {
      changes.emplace_back("line-missing"_id, algorithm.text_of(*line));
      --lacking;
    } else if (*now++ != *line) {
      changes.emplace_back("line-changed"_id, algorithm.text_of(now[-1]), algorithm.text_of(*line));
    }
  }
  return {"all-of"_id, changes};
}

}  // namespace attncheck
