#include "fuzz/probe/formulas.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "fuzz/case/draws.hpp"
#include "reports/wording/wording.hpp"

namespace attncheck {
namespace {

// So many cases with a length and a scale of their own, and each with so many indices.
struct Table {
  Table(Index cases, Index rows) {
    const Draw draw(1, Stream::kRows);
    for (Index piece = 0; piece < cases; ++piece) {
      for (Index row = 0; row < rows; ++row) {
        const Index length = 70 + draw[piece].below(300);
        entries.push_back({static_cast<size_t>(piece), static_cast<double>(draw[piece][row].below(length)),
                           static_cast<double>(length), 0.25 + draw[piece][-1].uniform()});
      }
    }
  }

  struct Entry {
    size_t piece;
    double j, length, scale;
  };

  std::vector<Variable> variables() const {
    const auto column = [&](const char* name, double Entry::*member) {
      return Variable{verbatim(name), [=, this](size_t n) { return entries[n].*member; }};
    };
    return {column("j", &Entry::j), column("length", &Entry::length), column("scale", &Entry::scale)};
  }

  std::string formula(Numbers numbers, const std::function<double(const Entry&)>& used) const {
    std::vector<Measurement> measurements;
    for (const Entry& entry : entries) {
      const double value = used(entry), room = numbers == Numbers::kWhole ? 0.25 : 0.004 * std::abs(value);
      measurements.push_back({entry.piece, entry.j, value - room, value + room});
    }
    return sentence_of(formula_for(variables(), measurements, numbers));
  }

  std::vector<std::string> condition(const std::function<bool(const Entry&)>& is_wrong) const {
    std::vector<Measurement> measurements;
    measurements.reserve(entries.size());
    for (const Entry& entry : entries)
      measurements.push_back({entry.piece, is_wrong(entry) ? 1.0 : 0.0, 0, 0});
    return sentences_of(condition_for(variables(), measurements));
  }

  std::vector<Entry> entries;
};

using Row = const Table::Entry&;

TEST(Formulas, FindAnIndexAndAFactor) {
  const Table table(12, 60);
  EXPECT_EQ(table.formula(Numbers::kWhole, [](Row x) { return x.length - std::floor(x.j / 32) * 32; }),
            "length - round_down(j, 32)");
  EXPECT_EQ(table.formula(Numbers::kReal, [](Row x) { return x.j / (x.scale + x.length); }),
            "j / (scale + length)");
}

TEST(Formulas, FindComparisons) {
  const Table table(12, 200);
  EXPECT_EQ(table.condition([](Row x) { return x.j >= std::floor(x.length / 64) * 64; }),
            std::vector<std::string>{"j >= round_down(length, 64)"});
  EXPECT_EQ(table.condition([](Row x) { return x.j >= 32 && x.j < x.length - 16; }),
            (std::vector<std::string>{"j >= 32", "j < length - 16"}));
}

TEST(Formulas, NoneFitsNumbersThatAreDrawnForEachCase) {
  for (const Index cases : {2, 4, 6, 9, 12}) {
    const Table table(cases, 40);
    for (Index seed = 0; seed < 20; ++seed) {
      const auto drawn = [=](Row x) { return Draw(seed, Stream::kV)[static_cast<Index>(x.piece)]; };
      const auto more = [&](Row x) { return x.j + static_cast<double>(1 + drawn(x).below(64)); };
      EXPECT_EQ(table.formula(Numbers::kWhole, more), "") << cases << " cases, seed " << seed;
      EXPECT_EQ(table.formula(Numbers::kReal, [&](Row x) { return x.j * (1.1 + drawn(x).uniform()); }), "");
      EXPECT_TRUE(
          table.condition([&](Row x) { return x.j > static_cast<double>(drawn(x).below(70)); }).empty());
    }
  }
}

}  // namespace
}  // namespace attncheck
