#include "fuzz/isolate/length_order.hpp"

#include <fmt/format.h>

#include <set>

#include "fuzz/shrink/neighbours.hpp"

namespace attncheck {
namespace {

class OrderFinder {
 public:
  OrderFinder(const Case& failing, const OpDeclaration& declared,
              const std::function<std::optional<bool>(const Case&)>& fails)
      : c_(failing), declared_(declared), fails_(fails) {}

  std::string rule() const {
    const Index q = c_.q_len, kv = c_.kv_len;
    if (q == kv) return needs_equal_lengths() ? "q_len = kv_len" : "";
    // Most faults end the search here, at the cost of one trial.
    if (fails_at(std::max(q, kv), std::max(q, kv)) != false) return "";

    const Index sign = q > kv ? 1 : -1, gap = std::abs(q - kv);
    const auto fail_from = [&](Index least) {
      return all_fail({sign * least, sign * least, sign * (least + 13), sign * least, sign * (least + 129)});
    };
    if (fail_from(gap) != true || all_fail({0, 0, 0, 0, 0}) != false) return "";
    const std::optional<bool> other_way_too = all_fail({-sign, -sign, -14 * sign, -sign, -130 * sign});
    if (gap == 1 || fail_from(1) == true) {
      if (!other_way_too) return "";
      return fmt::format("q_len {} kv_len", *other_way_too ? "!=" : q > kv ? ">" : "<");
    }
    const Index less = sign * (gap - 1);
    if (other_way_too != false || all_fail({less, less, less, less, less}) != false) return "";
    return fmt::format("{} > {}", q > kv ? "q_len - kv_len" : "kv_len - q_len", gap - 1);
  }

 private:
  // The shorter of the two lengths in turn: small, and at and past a tile.
  static constexpr std::array<Index, 5> kShorter{1, 4, 9, 64, 70};

  std::optional<bool> fails_at(Index q_len, Index kv_len) const {
    Case c = c_;
    c.q_len = q_len;
    c.kv_len = kv_len;
    return fails_(with_declared_alignment(c, c_, declared_));
  }

  bool needs_equal_lengths() const {
    const Index n = c_.q_len;
    return fails_at(n + 1, n) == false && fails_at(n, n + 1) == false && fails_at(n + 5, n + 5) == true &&
           fails_at(n + 8, n + 8) == true && fails_at(n + 8, n + 16) == false;
  }

  // With these differences q_len - kv_len, or the next larger ones that are declared. Nothing unless at least
  // three are judged, and all alike.
  std::optional<bool> all_fail(const std::array<Index, kShorter.size()>& differences) const {
    std::optional<bool> common;
    std::set<std::pair<Index, Index>> judged;
    for (size_t n = 0; n < kShorter.size(); ++n) {
      const bool more_queries = differences[n] > 0;
      const auto shorter = (more_queries ? declared_.kv_lengths : declared_.q_lengths).at_least(kShorter[n]);
      if (!shorter) continue;
      const auto longer = (more_queries ? declared_.q_lengths : declared_.kv_lengths)
                              .at_least(*shorter + std::abs(differences[n]));
      if (!longer || (differences[n] == 0 && longer != shorter)) continue;
      const auto lengths = more_queries ? std::pair(*longer, *shorter) : std::pair(*shorter, *longer);
      const std::optional<bool> failed =
          judged.contains(lengths) ? std::nullopt : fails_at(lengths.first, lengths.second);
      if (!failed) continue;
      if (common.value_or(*failed) != *failed) return std::nullopt;
      common = failed;
      judged.insert(lengths);
    }
    return judged.size() >= 3 ? common : std::nullopt;
  }

  const Case& c_;
  const OpDeclaration& declared_;
  const std::function<std::optional<bool>(const Case&)>& fails_;
};

}  // namespace

std::string length_order_rule(const Case& failing, const OpDeclaration& declared,
                              const std::function<std::optional<bool>(const Case&)>& fails) {
  return OrderFinder(failing, declared, fails).rule();
}

}  // namespace attncheck
