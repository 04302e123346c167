// One head's matrix as the pages draw it: pooled to a bounded number of cells, with a letter for each.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace attncheck {

struct Picture {
  enum class Kind : uint8_t { kError, kExpectedMask, kObservedMask, kExpectedSlots, kObservedSlots };

  static constexpr int64_t kMostCells = 128;  // along each side
  static constexpr double kMostWork = 1e9;    // multiplications, in the calls that are made only to draw one

  // An error's letter is '0' plus the number of these that error over bound exceeds.
  static constexpr std::array<double, 6> kErrorSteps{0.25, 0.5, 1, 2, 10, 100};
  static constexpr char kNotJudged = ' ', kNotFinite = 'N', kUnwritten = 'U';
  // A mask's letters. Only an observed mask has the last three, and kNotFinite.
  static constexpr char kHidden = '.', kVisible = '#', kMixed = ':', kExtra = '+', kMissing = '-',
                        kPhantom = 'P';

  Kind kind = Kind::kError;
  std::string output;  // of an error: "out", "dk", ...; of slots, the sequence's row of the table
  int64_t batch = 0, head = 0;
  int64_t rows = 0, columns = 0;            // of the matrix
  int64_t row_step = 1, column_step = 1;    // the size of a cell, which shows its worst element
  int64_t row_shard = 0, column_shard = 0;  // a shard's edge comes after every so many; 0 for none
  std::vector<std::string> cells;           // a string for each row of cells
  bool fits = false;                        // an observed mask accounts for the kernel's results

  bool operator==(const Picture&) const = default;
};

}  // namespace attncheck
