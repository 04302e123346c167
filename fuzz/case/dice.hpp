// Random choices. The generators supply the random words, since a worker does not link to RapidCheck.
#pragma once

#include <bit>
#include <cmath>

#include "fuzz/case/declaration.hpp"

namespace attncheck {

class Dice {
 public:
  explicit Dice(std::function<uint64_t()> words) : words_(std::move(words)) {}

  uint64_t word() { return words_(); }
  Index between(Index first, Index last) {
    return first + static_cast<Index>(word() % static_cast<uint64_t>(last - first + 1));
  }
  bool percent(Index chance) { return between(0, 99) < chance; }
  double uniform() { return static_cast<double>(word() >> 11) * 0x1p-53; }

  // Each power of two in the range is about as likely as any other.
  Index log_between(Index first, Index last) {
    const auto bits = [](Index value) {
      return static_cast<Index>(std::bit_width(static_cast<uint64_t>(value)));
    };
    const Index top = Index{1} << between(bits(first), bits(last));
    return between(std::max(first, top / 2), std::min(last, top - 1));
  }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  template <class T>
  T weighted(std::initializer_list<std::pair<Index, T>> choices) {
    Index total = 0;
    for (const auto& choice : choices) total += choice.first;
    Index roll = between(0, total - 1);
    for (const auto& choice : choices) {
      roll -= choice.first;
      if (roll < 0) return choice.second;
    }
    return choices.begin()->second;
  }

  // Any choice from `first` to `last`.
  template <class Enum>
  Enum enum_between(Enum first, Enum last) {
    return static_cast<Enum>(between(static_cast<Index>(first), static_cast<Index>(last)));
  }

  // One member of a non-empty set from the plug-in header.
  template <class Enum>
  Enum member_of(uint32_t set) {
    for (Index skip = between(0, std::popcount(set) - 1); skip > 0; --skip) set &= set - 1;
    return static_cast<Enum>(std::countr_zero(set));
  }

  // A member of the set next to `wanted`.
  Index nearby(const SizeSet& set, Index wanted) {
    const std::optional<Index> below = set.at_most(wanted);
    const std::optional<Index> above = set.at_least(wanted);
    if (below && above) return percent(50) ? *below : *above;
    return below.value_or(above.value_or(wanted));
  }

  // The type of a bias or a table: mostly the main one or float32.
  DType side_type(const OpDeclaration& d, DType main) {
    const uint32_t usual = d.side_dtypes & (bit_of(main) | ATTNCHECK_FP32);
    if (d.side_dtypes == 0) return main;
    return member_of<DType>(usual != 0 && percent(80) ? usual : d.side_dtypes);
  }

 private:
  std::function<uint64_t()> words_;
};

}  // namespace attncheck
