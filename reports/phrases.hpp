// What the terminal, summary.md, junit.xml and index.html all say about a result. It is not yet escaped.
#pragma once

#include <filesystem>

#include "fuzz/campaign/result.hpp"

namespace attncheck {

constexpr std::array<const char*, 3> kCommandNames{"gate", "fuzz", "replay"};

constexpr const char* name_of(Mode mode) { return kCommandNames[static_cast<size_t>(mode)]; }

// Why a report is partial that was written while its run went on.
constexpr const char* kStillRunning = "it was killed, or is still running";

// "PASS", "FAIL", "TOO LITTLE WAS JUDGED" or "NOT FINISHED".
const char* verdict_word(ExitCode code);

// "cpu on x86-64: 3,012 cases judged in 20.1 s, seed 0"
std::string run_sentence(const RunResult& result);

// "7" or, for a merged result, "7, 8, 9".
std::string seeds_of(const RunResult& result);

// "2/4", counted from 1; "" for a whole run.
std::string shard_name(const Selection& selection);

// "10 passed, 2 failed, 0 inconclusive, 1 unsupported"
std::string counts_sentence(const Tally& tally);

// "judged 66 of 3,000 planned cases (2%)"
std::string share_sentence(const RunResult& result);

// "no useful bound on 0.1% of out, 0.9% of dq", for the cases that passed; "" if there is none to tell.
std::string unjudged_elements_sentence(const Tally& tally);

// What limits the verdict, or calls for action: an early end, a missing shard, a stale known entry.
std::vector<std::string> warning_lines(const RunResult& result);

// The rest of a summary: errors, paths, known entries and coverage, with long lists cut short.
std::vector<std::string> detail_lines(const RunResult& result);

// "12 failed", "not reached", ...
std::string known_state(const RunResult& result, const KnownEntry& entry);

// "wrong-values in forward: attention bf16 q_len=1 ..."
std::string finding_title(const Finding& finding);

// The diagnosis, and where the finding came from.
std::vector<std::string> finding_lines(const Finding& finding);

std::string known_entry_text(const Finding& finding);

// For a POSIX shell. Without a `file`, the command holds the case, and so works on any machine.
std::string replay_command(const RunResult& result, const Finding& finding,
                           const std::optional<std::filesystem::path>& file = {});

}  // namespace attncheck
