#include "fuzz/campaign/result.hpp"

#include "reference/fields.hpp"

namespace attncheck {
namespace {

// A kernel may put sizes into its reasons, which would make them endless.
constexpr size_t kMostReasons = 32;

// FNV-1a.
void absorb(uint64_t& digest, std::string_view text) {
  for (const char letter : text) digest = (digest ^ static_cast<uint8_t>(letter)) * 0x100000001b3ULL;
}

}  // namespace

void Tally::add(const Case& c, const Verdict& verdict) {
  absorb(digest, describe(c) + std::to_string(static_cast<int>(verdict.outcome)));

  if (!verdict.judged()) {
    ++(verdict.outcome == Outcome::kInconclusive ? inconclusive : unsupported);
    ++not_judged[not_judged.contains(verdict.detail) || not_judged.size() < kMostReasons ? verdict.detail
                                                                                         : "other reasons"];
    return;
  }

  ++(verdict.failed() ? failed : passed);

  if (verdict.judged_share < 1) {
    ++sampled;
    sampled_shares += verdict.judged_share;
  }
  for (size_t output = 0; output < kOutputNames.size() && !verdict.failed(); ++output) {
    error_over_bound[output] = std::max(error_over_bound[output], verdict.error_over_bound[output]);
  }
  if (!verdict.forward_path.empty()) {
    auto& counts = paths[verdict.forward_path];
    ++counts[c.op == Op::kRope ? "rope" : "forward"];
    if (c.mesh > 1) ++counts["forward_on_mesh"];
  }
  if (!verdict.backward_path.empty()) ++paths[verdict.backward_path]["backward"];
}

ExitCode exit_code(const RunResult& result) {
  if (!result.findings.empty()) return kExitFinding;
  if (result.interrupted) return kExitAborted;
  if (result.tally.passed == 0 || (result.mode == Mode::kGate && !result.coverage.features.unjudged.empty()))
    return kExitTooLittle;
  return kExitPassed;
}

}  // namespace attncheck
