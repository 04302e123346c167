// Random choices from RapidCheck's generator state.
#pragma once

#include <rapidcheck/Random.h>

#include <bit>
#include <cmath>

#include "fuzz/cases/declaration.hpp"

namespace attncheck {

class Dice {
 public:
  explicit Dice(const rc::Random& random) : random_(random) {}

  Index between(Index first, Index last) {
    return first + static_cast<Index>(random_.next() % static_cast<uint64_t>(last - first + 1));
  }
  bool percent(Index chance) { return between(0, 99) < chance; }
  double uniform() { return static_cast<double>(random_.next() >> 11) * 0x1p-53; }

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

 private:
  rc::Random random_;
};

}  // namespace attncheck
