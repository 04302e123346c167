#include "reports/merge.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>
#include <tuple>

#include "fuzz/case/fields.hpp"
#include "fuzz/findings/deduplication.hpp"
#include "reference/bad_input.hpp"
#include "reports/phrases.hpp"

namespace attncheck {
namespace {

constexpr size_t kMostParts = 16384;  // so that sums of counts cannot overflow
constexpr Index kMostNamed = 8;

using WhereTexts = std::set<std::string>;

WhereTexts conditions_of(const MergedRun& run) {
  return {run.selection.where.begin(), run.selection.where.end()};
}

// Whole runs may be merged across versions, but shards make a whole only if they tested the same thing.
Fingerprints fingerprints_of(const RunResult& result) {
  // A kernel that did not load has told nothing.
  if (result.tally.total() == 0) return {};
  Fingerprints prints = result.fingerprints;
  if (!prints.contains("declaration"))
    prints["declared features"] = fmt::format("{}", fmt::join(result.coverage.undeclared, " "));
  if (result.selection.shards <= 1) return prints;
  prints["version of attncheck"] = result.attncheck;
  for (const auto& [name, version] : result.versions) prints["version of " + name] = version;
  return prints;
}

std::vector<MergedRun> runs_in(const NamedResult& part) {
  const RunResult& result = part.result;
  if (!result.merged.empty()) return result.merged;
  return {{part.folder, result.device, result.seed, result.tally.digest, result.selection,
           result.tally.judged(), result.seconds, result.stopped_early, fingerprints_of(result)}};
}

void require_alike(const NamedResult& first, const NamedResult& other) {
  if (other.result.kernel != first.result.kernel) {
    throw BadInput(fmt::format("{} is a report on another kernel: {}, where {} has {}", other.folder,
                               other.result.kernel, first.folder, first.result.kernel));
  }
  if (other.result.mode != first.result.mode) {
    throw BadInput(fmt::format("{} is a report of another command: {}, where {} has {}", other.folder,
                               name_of(other.result.mode), first.folder, name_of(first.result.mode)));
  }
}

[[noreturn]] void refuse_pair(const MergedRun& a, const MergedRun& b, const std::string& cause) {
  throw BadInput(fmt::format("{} and {} {}", a.folder, b.folder, cause));
}

// No case may count twice. A replay's seed says nothing about its files, and an older report names no shard.
void require_disjoint(Mode mode, const std::vector<MergedRun>& runs) {
  std::map<std::pair<uint64_t, WhereTexts>, std::map<Index, const MergedRun*>> campaigns;
  std::map<uint64_t, const MergedRun*> digests;
  for (const MergedRun& run : runs) {
    const Selection& own = run.selection;
    if (mode == Mode::kReplay || own.shards == 0) {
      if (run.judged > 0 && run.digest != 0 && !digests.emplace(run.digest, &run).second)
        refuse_pair(*digests[run.digest], run, "hold the same cases, which would count twice");
      continue;
    }
    auto& shards = campaigns[{run.seed, conditions_of(run)}];
    const MergedRun& first = shards.empty() ? run : *shards.begin()->second;
    if (first.selection.shards != own.shards) {
      refuse_pair(first, run,
                  fmt::format("overlap: they split seed {} into {} and into {}", run.seed,
                              first.selection.shards, own.shards));
    }
    if (!shards.emplace(own.shard, &run).second) {
      refuse_pair(*shards[own.shard], run,
                  fmt::format("are both {} of seed {}, which would count twice",
                              own.shards > 1 ? "shard " + shard_name(own) : "the whole", run.seed));
    }
    if (mode == Mode::kGate && first.selection.cases != own.cases)
      refuse_pair(first, run, "are not shards of one gate: their --cases differ");
  }
}

std::optional<std::string> absent_shards(Index shards, const std::set<Index>& present,
                                         const std::string& of) {
  const Index absent = shards - std::ssize(present);
  if (absent == 0) return std::nullopt;
  std::vector<std::string> names;
  for (Index shard = 1; shard <= shards && std::ssize(names) < kMostNamed; ++shard) {
    if (shard < shards && !present.contains(shard)) names.push_back(fmt::format("{}/{}", shard, shards));
    if (shard == shards && !present.contains(0)) names.push_back(fmt::format("{0}/{0} (or 0/{0})", shards));
  }
  return fmt::format("missing{}: shard{} {}{}", of, absent == 1 ? "" : "s", fmt::join(names, ", "),
                     absent > kMostNamed ? fmt::format(" and {} more", absent - kMostNamed) : "");
}

std::vector<std::string> disagreements(const std::vector<MergedRun>& runs) {
  std::map<std::string, const MergedRun*> first;
  std::set<std::string> told;
  std::vector<std::string> lines;
  for (const MergedRun& run : runs) {
    for (const auto& [name, print] : run.fingerprints) {
      const MergedRun& other = *first.try_emplace(name, &run).first->second;
      if (other.fingerprints.at(name) != print && told.insert(name).second)
        lines.push_back(
            fmt::format("{} and {} did not test the same kernel in the same way: they differ in the {}",
                        other.folder, run.folder, name));
    }
  }
  return lines;
}

std::vector<std::string> missing_from(Mode mode, const std::vector<MergedRun>& runs) {
  std::map<std::pair<Index, WhereTexts>, std::map<uint64_t, std::set<Index>>> splits;  // shards by seed
  for (const MergedRun& run : runs) {
    if (run.selection.shards > 1)
      splits[{run.selection.shards, conditions_of(run)}][run.seed].insert(run.selection.shard);
  }
  std::vector<std::string> gaps = disagreements(runs);
  for (const auto& [split, seeds] : splits) {
    // Without --seed, each shard of a fuzzing run draws its own.
    const bool seeds_are_fresh = mode != Mode::kGate && std::ranges::all_of(seeds, [](const auto& seed) {
                                   return seed.second.size() == 1;
                                 });
    std::map<std::string, std::set<Index>> sets;
    for (const auto& [seed, shards] : seeds)
      sets[seeds_are_fresh || seeds.size() == 1 ? "" : fmt::format(" from seed {}", seed)].insert(
          shards.begin(), shards.end());
    for (const auto& [of, shards] : sets) {
      if (const auto gap = absent_shards(split.first, shards, of)) gaps.push_back(*gap);
    }
  }
  for (const MergedRun& run : runs) {
    if (run.judged == 0 && !run.stopped_early.empty()) gaps.push_back(run.folder + " judged no case");
  }
  return gaps;
}

void add_new(std::vector<std::string>& list, const std::vector<std::string>& more) {
  std::set<std::string> seen(list.begin(), list.end());
  std::ranges::copy_if(more, std::back_inserter(list),
                       [&](const std::string& item) { return seen.insert(item).second; });
}

void add_coverage(Coverage& sum, const Coverage& part) {
  for (CoverageTable Coverage::*which :
       {&Coverage::features, &Coverage::pairs, &Coverage::sizes, &Coverage::families}) {
    CoverageTable& table = sum.*which;
    for (const auto& [name, count] : (part.*which).judged) table.judged[name] += count;
    for (const auto names : {&CoverageTable::unjudged, &CoverageTable::refused}) {
      add_new(table.*names, (part.*which).*names);
      std::erase_if(table.*names, [&](const std::string& name) { return table.judged.contains(name); });
    }
  }
  std::erase_if(sum.features.unjudged, [&](const std::string& name) { return cases_with(sum, name) > 0; });
  add_new(sum.undeclared, part.undeclared);
}

void add_gaps(RunResult& sum, const RunResult& part) {
  for (const auto& [name, own] : part.gaps) {
    Gap& gap = sum.gaps[name];
    gap = {gap.tried + own.tried, own.tried > gap.tried ? own.reason : gap.reason,
           gap.beyond_chance || own.beyond_chance};
  }
  std::erase_if(sum.gaps, [&](const auto& entry) { return cases_with(sum.coverage, entry.first) > 0; });
}

void add_known(std::vector<KnownEntry>& sum, const std::vector<KnownEntry>& part) {
  const auto key = [](const KnownEntry& entry) {
    return std::tie(entry.where, entry.kind, entry.reason, entry.excused);
  };
  const auto earlier = std::ssize(sum);
  for (const KnownEntry& entry : part) {
    const auto same = std::find_if(sum.begin(), sum.begin() + earlier,
                                   [&](const KnownEntry& other) { return key(other) == key(entry); });
    if (same == sum.begin() + earlier) {
      sum.push_back(entry);
    } else {
      same->judged += entry.judged;
      same->failures += entry.failures;
      same->seen.add(entry.seen);
      same->lapsed = same->lapsed || entry.lapsed;
    }
  }
}

// A finding that was looked into comes before one that was not, and then the smaller case.
auto preference(const Finding& finding) {
  const Case& c = finding.file.subject;
  return std::tuple(!finding.confirmed, finding.diagnosis.size() <= 1,
                    c.q_len + c.kv_len + c.head_dim + c.batch + c.heads + c.mesh, describe(c).size());
}

// What one run has told apart stays apart: it knew more than its report holds.
void add_findings(RunResult& sum, const RunResult& part, bool name_seed) {
  const auto earlier = sum.mode == Mode::kReplay ? 0 : std::ssize(sum.findings);
  for (Finding finding : part.findings) {
    if (name_seed) finding.source += fmt::format(" of seed {}", part.seed);
    const auto end = sum.findings.begin() + earlier;
    auto same = std::find_if(sum.findings.begin(), end, [&](const Finding& other) {
      return other.file == finding.file && other.verdict.failure == finding.verdict.failure;
    });
    if (same == end)
      same = std::find_if(sum.findings.begin(), end,
                          [&](const Finding& other) { return same_cause(other, finding); });
    if (same == end) {
      sum.findings.push_back(std::move(finding));
      continue;
    }
    if (preference(finding) < preference(*same)) std::swap(*same, finding);
    same->count(finding);
  }
  if (sum.mode != Mode::kReplay) join_crashes(sum.findings);
  put_worst_first(sum.findings);
}

// Machines may differ, and then each of their devices and versions is named.
void describe_machines(RunResult& sum, const std::vector<NamedResult>& parts) {
  std::vector<std::string> devices, names;
  std::map<std::string, std::vector<std::string>> versions;
  for (const MergedRun& run : sum.merged) {
    if (!run.device.empty()) add_new(devices, {run.device});
  }
  for (const NamedResult& part : parts) {
    for (const auto& [name, version] : part.result.versions) {
      add_new(names, {name});
      add_new(versions[name], {version});
    }
  }
  sum.device = fmt::format("{}", fmt::join(devices, " and "));
  for (const std::string& name : names)
    sum.versions.emplace_back(name, fmt::format("{}", fmt::join(versions[name], " and ")));
}

// "it was interrupted (in shard-2, shard-5)"
std::string why_stopped(const std::vector<NamedResult>& parts) {
  std::map<std::string, std::vector<std::string>> folders;
  for (const NamedResult& part : parts) {
    if (!part.result.stopped_early.empty()) folders[part.result.stopped_early].push_back(part.folder);
  }
  std::vector<std::string> reasons;
  for (const auto& [reason, list] : folders) {
    const Index named = std::min(kMostNamed, std::ssize(list));
    reasons.push_back(
        fmt::format("{} (in {}{})", reason, fmt::join(list.begin(), list.begin() + named, ", "),
                    named < std::ssize(list) ? fmt::format(" and {} more", std::ssize(list) - named) : ""));
  }
  return fmt::format("{}", fmt::join(reasons, ", and because "));
}

}  // namespace

RunResult merge_results(std::vector<NamedResult> parts) {
  if (parts.empty() || parts.size() > kMostParts)
    throw BadInput(fmt::format("merge takes 1 to {} reports", kMostParts));
  for (const NamedResult& part : parts) require_alike(parts.front(), part);
  std::ranges::sort(parts, {}, [](const NamedResult& part) {
    const Selection& selection = part.result.selection;
    return std::tuple(part.result.seed, selection.shard == 0 ? selection.shards : selection.shard,
                      part.folder);
  });

  const RunResult& first = parts.front().result;
  RunResult sum;
  sum.mode = first.mode;
  sum.kernel = first.kernel;
  sum.seed = first.seed;
  sum.replay_options = first.replay_options;
  for (const NamedResult& part : parts) std::ranges::move(runs_in(part), std::back_inserter(sum.merged));
  require_disjoint(sum.mode, sum.merged);
  sum.missing = missing_from(sum.mode, sum.merged);
  if (std::ranges::all_of(sum.merged, [&](const MergedRun& run) {
        return conditions_of(run) == conditions_of(sum.merged.front());
      }))
    sum.selection.where = sum.merged.front().selection.where;

  const bool several_seeds =
      std::ranges::any_of(sum.merged, [&](const MergedRun& run) { return run.seed != sum.seed; });
  for (const auto& [folder, part] : parts) {
    sum.seconds += part.seconds;
    sum.interrupted = sum.interrupted || part.interrupted;
    sum.tally.add(part.tally);
    add_coverage(sum.coverage, part.coverage);
    add_gaps(sum, part);
    sum.planned += part.planned;
    sum.unjudged_files.insert(part.unjudged_files.begin(), part.unjudged_files.end());
    add_new(sum.untested, part.untested);
    add_new(sum.passed_over, part.passed_over);
    add_known(sum.known, part.known);
    add_findings(sum, part, several_seeds && part.merged.empty());
  }
  // A plan that only some runs state would make the others' cases seem to fill it.
  for (const auto& [folder, part] : parts)
    sum.planned += sum.planned > 0 && part.planned == 0 ? part.tally.judged() : 0;
  describe_machines(sum, parts);
  sum.stopped_early = why_stopped(parts);
  return sum;
}

}  // namespace attncheck
