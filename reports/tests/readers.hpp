// What must hold of each reader, whatever the text. The seeded tests and libFuzzer share it.
#pragma once

#include <array>
#include <string_view>

namespace attncheck::testing {

// "case", "known", "where" and "report". reports/tests/readers/ has a folder of valid texts for each.
constexpr std::array<const char*, 4> kReaders{"case", "known", "where", "report"};

// Returns whether the text was accepted. Throws if a refusal gives no cause, or if what was accepted cannot
// be used, or written and read again.
bool try_reader(std::string_view reader, std::string_view text);

}  // namespace attncheck::testing
