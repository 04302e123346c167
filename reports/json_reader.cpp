#include "reports/json_reader.hpp"

#include <fmt/format.h>

#include <charconv>

#include "fuzz/case/json_text.hpp"
#include "fuzz/protocol/statement_json.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"
#include "reports/report_members.hpp"

namespace attncheck {
namespace {

constexpr size_t kLargestReport = size_t{64} << 20;

// Each is compared with every other.
constexpr size_t kMostProposedEntries = 1024;

// A value and its place in the file. An absent one reads as empty or zero, unless it was `required`.
class Node {
 public:
  Node(const Json* json, std::string place) : json_(json), place_(std::move(place)) {}

  explicit operator bool() const { return json_ != nullptr && !json_->is_null(); }

  [[noreturn]] void refuse(std::string_view cause) const {
    throw BadInput(fmt::format("{} {}", place_.empty() ? "the report" : place_, cause));
  }

  Node operator[](const std::string& key) const {
    const bool present = holds(&Json::is_object, "an object") && json_->contains(key);
    return {present ? &(*json_)[key] : nullptr, place_.empty() ? key : place_ + "." + key};
  }

  Node required(const std::string& key) const {
    Node member = (*this)[key];
    if (!member) member.refuse("is missing");
    return member;
  }

  std::vector<Node> items() const {
    std::vector<Node> nodes;
    if (!holds(&Json::is_array, "a list")) return nodes;
    for (const Json& item : *json_) {
      nodes.emplace_back(&item, fmt::format("{}[{}]", place_, nodes.size()));
      if (!nodes.back()) nodes.back().refuse("must not be null");
    }
    return nodes;
  }

  std::vector<std::pair<std::string, Node>> members() const {
    std::vector<std::pair<std::string, Node>> nodes;
    if (!holds(&Json::is_object, "an object")) return nodes;
    for (const auto& item : json_->items())
      nodes.emplace_back(item.key(),
                         Node(&item.value(), fmt::format("{}[{}]", place_, in_quotes(item.key()))));
    return nodes;
  }

  bool flag() const { return holds(&Json::is_boolean, "true or false") && json_->get<bool>(); }
  std::string text() const { return holds(&Json::is_string, "text") ? json_->get<std::string>() : ""; }
  uint64_t whole() const {
    return holds(&Json::is_number_unsigned, "a whole number from 0 up") ? json_->get<uint64_t>() : 0;
  }

  Index count(Index least = 0, Index most = kLargestCount) const {
    if (std::cmp_less(whole(), least) || std::cmp_greater(whole(), most))
      refuse(fmt::format("must be from {} to {}", least, most));
    return static_cast<Index>(whole());
  }

  double number(double most) const {
    const double value = holds(&Json::is_number, "a number") ? json_->get<double>() : 0;
    if (value < 0 || value > most) refuse(fmt::format("must be from 0 to {}", most));
    return value;
  }

  template <class Enum>
  Enum choice(std::span<const char* const> names) const {
    const auto found = std::ranges::find(names, text());
    if (found == names.end()) refuse("is an " + unknown_name("name", text(), {names.begin(), names.end()}));
    return static_cast<Enum>(found - names.begin());
  }

  // What another reader makes of the value, with this place in its complaint.
  template <class Read>
  auto through(const Read& read) const {
    try {
      return read(*json_);
    } catch (const BadInput& error) {
      refuse(fmt::format("is not valid: {}", error.what()));
    }
  }

 private:
  bool holds(bool (Json::*test)() const noexcept, const char* kind) const {
    if (*this && !(json_->*test)()) refuse(fmt::format("must be {}", kind));
    return static_cast<bool>(*this);
  }

  const Json* json_;
  std::string place_;
};

class MemberReader {
 public:
  static void read(const Node& node, bool& flag) { flag = node.flag(); }
  static void read(const Node& node, std::string& text) { text = node.text(); }
  static void read(const Node& node, uint64_t& whole) { whole = node.whole(); }
  static void read(const Node& node, Index& count) { count = node.count(); }
  static void read(const Node& node, double& seconds) { seconds = node.number(1e13); }
  static void read(const Node& node, std::optional<Index>& count) {
    count = node ? std::optional(node.count()) : std::nullopt;
  }
  template <class T>
  static void read(const Node& node, std::vector<T>& items) {
    for (const Node& item : node.items()) read(item, items.emplace_back());
  }
  template <class T>
  static void read(const Node& node, std::map<std::string, T>& named) {
    for (const auto& [name, value] : node.members()) read(value, named[name]);
  }
  template <class T>
  static void read(const Node& node, T& value) {
    MemberReader reader(node);
    each_member(reader, value);
  }

  template <class T>
  void operator()(const char* name, T& value, Accepted accepted = {}) const {
    const Node member = accepted.is_required ? node_.required(name) : node_[name];
    if constexpr (std::is_same_v<T, Index>) {
      value = member.count(accepted.least, accepted.most);
    } else {
      read(member, value);
    }
  }

  void unless_empty(const char* name, auto& list) const { (*this)(name, list); }

  template <class Enum>
  void choice(const char* name, Enum& value, std::span<const char* const> names) const {
    value = node_.required(name).choice<Enum>(names);
  }

  void digest(const char* name, uint64_t& value) const {
    const std::string text = node_[name].text();
    const char* const end = text.data() + text.size();
    if (node_[name] && (text.size() != 16 || std::from_chars(text.data(), end, value, 16).ptr != end))
      node_[name].refuse("must be 16 hexadecimal digits");
  }

 private:
  explicit MemberReader(const Node& node) : node_(node) {}

  const Node& node_;
};

Picture read_picture(const Node& node) {
  Picture picture;
  MemberReader::read(node, picture);
  const Index down = ceil_div(picture.rows, picture.row_step);
  const Index across = ceil_div(picture.columns, picture.column_step);
  if (std::max(down, across) > Picture::kMostCells)
    node.refuse(fmt::format("has more than {} cells along a side", Picture::kMostCells));
  if (std::ssize(picture.cells) != down ||
      std::ranges::any_of(picture.cells, [&](const std::string& row) { return std::ssize(row) != across; }))
    node["cells"].refuse(fmt::format("must be {} rows of {} letters", down, across));
  return picture;
}

// Merge copies this file, and a page links to it.
std::string read_script(const Node& node) {
  const std::filesystem::path path = node.text();
  const auto plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_';
  };
  if (node && (path.parent_path() != "findings" || path.extension() != ".py" ||
               !std::ranges::all_of(path.stem().string(), plain)))
    node.refuse("must be like findings/NAME.py");
  return path;
}

KnownEntry read_known(const Node& node) {
  KnownEntry entry = node.through(known_entry_from);
  MemberReader::read(node, entry);
  if (node["seen"]) entry.seen = node["seen"].through(symptoms_in);
  return entry;
}

Finding read_finding(const Node& node) {
  Finding finding;
  MemberReader::read(node, finding);
  if (!node["confirmed"]) finding.confirmed = true;
  finding.file = node.required("case").through(case_file_from);
  finding.original =
      node["original"] ? node["original"].through(case_file_from).subject : finding.file.subject;
  const std::string diagnosis = node.required("diagnosis").text();
  std::string line;
  for (size_t start = 0, end = 0; start < diagnosis.size(); start = end + 1) {
    end = std::min(diagnosis.find('\n', start), diagnosis.size());
    line = diagnosis.substr(start, end - start);
    finding.diagnosis.push_back(verbatim(line));
  }
  finding.verdict = failed(finding.verdict.failure, finding.verdict.pass, line);
  finding.verdict.cause =
      node["cause_data"] ? node["cause_data"].through(statement_from) : verbatim(node["cause"].text());
  for (const Condition& rule : parse_conditions(finding.size_rules))
    finding.tests.emplace_back([rule](const Case& c) { return rule.holds(c); });
  const std::vector<Node> entries = node["known_entries"].items();
  if (entries.size() > kMostProposedEntries)
    node["known_entries"].refuse(fmt::format("must have at most {} entries", kMostProposedEntries));
  for (const Node& item : entries) finding.reported_entries.push_back(read_known(item));
  finding.script = read_script(node["script"]);
  finding.unusual_input = verbatim(node["unusual_input"].text());
  for (const Node& item : node["pictures"].items()) finding.pictures.push_back(read_picture(item));
  for (const Node& item : node["original_pictures"].items())
    finding.original_pictures.push_back(read_picture(item));
  return finding;
}

std::vector<Finding> read_findings(const Node& node) {
  std::vector<Finding> findings;
  Index failures = 0;
  for (const Node& item : node.items()) {
    failures += findings.emplace_back(read_finding(item)).failures;
    if (failures > kLargestCount) node.refuse(fmt::format("count more than {} failures", kLargestCount));
  }
  return findings;
}

// What the report holds in another form than the tally.
void finish_tally(const Node& report, Tally& tally) {
  if (report.required("cases").count() != tally.judged())
    report["cases"].refuse("must be passed plus failed");
  MemberReader::read(report["not_judged"], tally.not_judged);
  tally.sampled = report["sampled"]["cases"].count(0, tally.judged());
  tally.sampled_shares = report["sampled"]["share_of_rows"].number(1) * static_cast<double>(tally.sampled);
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    tally.error_over_bound[output] =
        report["error_over_bound"][kOutputNames[output]].number(std::numeric_limits<double>::max());
    const Node histogram = report["error_histograms"][kOutputNames[output]];
    const std::vector<Node> bins = histogram.items();
    if (histogram && bins.size() != tally.error_histograms[output].size())
      histogram.refuse(fmt::format("must have {} counts", tally.error_histograms[output].size()));
    for (size_t bin = 0; bin < bins.size(); ++bin)
      tally.error_histograms[output][bin] = bins[bin].count(0, tally.passed);
    tally.unjudged_shares[output] = report["unjudged_elements"][kOutputNames[output]].number(1) *
                                    static_cast<double>(tally.passed_with(output));
  }
}

void read_ending(const Node& report, RunResult& result) {
  const Index code = report.required("exit_code").count(0, kExitAborted);
  if (!report["interrupted"]) result.interrupted = code == kExitAborted;
  if (report.required("partial").flag() && result.stopped_early.empty() && result.missing.empty()) {
    result.stopped_early = kStillRunning;
    result.interrupted = true;
  }
  // Whether enough was judged is decided anew, since earlier versions asked for less.
  const auto ending = [](Index exit) { return exit == kExitTooLittle ? Index{kExitPassed} : exit; };
  if (ending(code) != ending(exit_code(result)))
    report["exit_code"].refuse(fmt::format("is {}, but the rest of the report calls for {}", code,
                                           static_cast<int>(exit_code(result))));
}

}  // namespace

RunResult parse_report(std::string_view text) {
  const Json json = parse_json(text);
  const Node report(&json, "");
  if (const uint64_t version = report.required("version").whole(); version != kReportFormatVersion) {
    report["version"].refuse(
        fmt::format("is {}, but this attncheck reads reports of version {}", version, kReportFormatVersion));
  }
  RunResult result;
  const Node command = report.required("command");
  if (std::ranges::find(kCommandNames, command.text()) == kCommandNames.end())
    command.refuse(fmt::format("is {}, not gate, fuzz or replay", in_quotes(command.text())));
  MemberReader::read(report, result);
  for (const auto& [name, version] : report["versions"].members())
    result.versions.emplace_back(name, version.text());
  finish_tally(report, result.tally);
  result.findings = read_findings(report.required("findings"));
  for (const Node& item : report["known"].items()) result.known.push_back(read_known(item));
  for (const Node& item : report["unjudged_files"].items())
    result.unjudged_files[item.required("file").text()] = item["reason"].text();
  read_ending(report, result);
  return result;
}

RunResult load_report(const std::filesystem::path& file) {
  try {
    return parse_report(read_text_file(file, kLargestReport));
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("{}: {}", file.string(), error.what()));
  }
}

}  // namespace attncheck
