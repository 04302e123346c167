#include "fuzz/findings/remedies.hpp"

#include "fuzz/case/feature.hpp"
#include "fuzz/case/precisions.hpp"
#include "fuzz/case/redeclaration.hpp"

namespace attncheck {
namespace {

bool has(const Statements& lines, StatementId id) {
  return std::ranges::count(lines, id.name, &Statement::id) > 0;
}

bool is_precision(const std::string& remedy) { return remedy.starts_with("precision="); }

Outcome outcome_under(Worker& worker, const std::string& arguments, CaseFile file) {
  const Declaration declaration = redeclared(worker.declaration(), arguments);
  file.subject = conforming_to(declaration, file.subject);
  for (Case& earlier : file.after) earlier = conforming_to(declaration, earlier);
  if (contradiction(file.subject) != nullptr) return Outcome::kUnsupported;
  return check_file(worker, file, {.redeclared = arguments}).outcome;
}

// The shrunk case, with the lengths and the values of the one that was first seen. That one's other features
// may meet a second fault.
Case at_first_lengths(const Finding& finding) {
  Case c = finding.file.subject;
  for (const char* name : {"q_len", "kv_len", "judged_rows", "values", "depth", "seed"}) {
    const Field& field = field_named(name);
    if (field.applies_to(c.op)) field.assign(c, field.get(finding.original));
  }
  return canonical(c);
}

Case without_masks(Case c) {
  for (const Feature* feature : features()) {
    if (feature->kind == Feature::Kind::kVisibility) feature->turn_off(c);
  }
  return canonical(c);
}

// A remedy under which the cases are no longer generated clears nothing.
bool clears(Worker& worker, const Finding& finding, const std::string& remedy, bool fits_roughly) {
  // A convention holds whatever else the kernel rounds.
  const std::string loosely =
      is_precision(remedy) ? remedy : joined_arguments(precision_argument(kWidestPrecision), remedy);
  const Outcome shrunk = outcome_under(worker, fits_roughly ? loosely : remedy, finding.file);
  if (shrunk == Outcome::kFail || shrunk == Outcome::kUnsupported) return false;
  const Case larger = at_first_lengths(finding);
  if (outcome_under(worker, loosely, {larger}) == Outcome::kFail) return false;
  // Nor may it break what is right now.
  return is_precision(remedy) || outcome_under(worker, loosely, {without_masks(larger)}) != Outcome::kFail;
}

// These name a rounding for which there is no declaration.
bool names_a_rounding(const Statement& cause) {
  constexpr std::array kRoundings{"rounded"_id, "truncated"_id, "backward-lse-rounded"_id,
                                  "subnormal-weights-flushed"_id};
  if (cause.is("differs"_id))
    return std::get<Statements>(cause.parameters.back()).front().is("is-rounded-to"_id);
  return std::ranges::any_of(kRoundings, [&](StatementId id) { return cause.is(id); });
}

}  // namespace

void keep_proved_remedies(Worker& worker, Finding& finding, Statements& lines) {
  for (Statement& line : lines) {
    if (line.remedy.empty() || line.is("also-other-rounding"_id)) continue;
    // The second of two remedies is part of the first.
    std::string remedy = line.remedy;
    for (const Statement& other : lines)
      remedy = other.is("also-other-rounding"_id) ? joined_arguments(remedy, other.remedy) : remedy;
    if (clears(worker, finding, remedy, has(lines, "fits-roughly"_id))) continue;
    if (finding.verdict.cause.remedy == line.remedy) finding.verdict.cause.remedy.clear();
    line.remedy.clear();
  }
  if (std::ranges::all_of(lines, &std::string::empty, &Statement::remedy))
    std::erase_if(lines, [](const Statement& line) { return line.is("stops-testing"_id); });
}

Statement kind_of_wrong(Worker& worker, const Finding& finding, const Statements& lines) {
  const auto remedied = std::ranges::find_if(lines, [](const Statement& line) {
    return !line.remedy.empty() && !line.is("also-other-rounding"_id);
  });
  if (remedied != lines.end()) return is_precision(remedied->remedy) ? "is-coarser"_id : "is-convention"_id;
  if (names_a_rounding(finding.verdict.cause)) return "is-coarser"_id;
  const bool is_sure = has(lines, "kept-state"_id) ||
                       (finding.verdict.cause && !finding.verdict.cause.is("looser-model"_id)) ||
                       outcome_under(worker, widest_arguments(), finding.file) == Outcome::kFail;
  return is_sure ? "is-wrong"_id : "is-wrong-as-measured"_id;
}

}  // namespace attncheck
