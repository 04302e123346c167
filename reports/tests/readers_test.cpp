#include "reports/tests/readers.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>

namespace attncheck::testing {
namespace {

// Replaces a letter, or a run of digits, with something that readers trip on.
std::string damaged(std::string text, std::mt19937& random) {
  static const std::vector<std::string> kLetters{"",   "{",  "]",  ",", ":",  "\"",
                                                 "\\", "/*", "..", "=", "\n", "\xff"};
  static const std::vector<std::string> kNumbers{
      "0", "1", "-1", "0.5", "1e-320", "1e308", "2147483648", "9223372036854775808", "null", "nan"};
  constexpr const char* kDigits = "0123456789";
  const size_t at = random() % text.size();
  const size_t number = text.find_first_of(kDigits, at);
  if (number == std::string::npos || random() % 2 == 0)
    return text.replace(at, 1, kLetters[random() % kLetters.size()]);
  return text.replace(number, text.find_first_not_of(kDigits, number) - number,
                      kNumbers[random() % kNumbers.size()]);
}

class Reader : public ::testing::TestWithParam<const char*> {};

TEST_P(Reader, RefusesDamagedTextOrGivesSomethingUsable) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the same damage on every run
  std::mt19937 random(1);
  std::array<int, 2> refused_and_accepted{};
  const std::filesystem::path folder = ATTNCHECK_SOURCE_DIR "/reports/tests/readers";
  for (const auto& sample : std::filesystem::directory_iterator(folder / GetParam())) {
    std::ifstream file(sample.path());
    const std::string valid{std::istreambuf_iterator<char>(file), {}};
    ASSERT_TRUE(try_reader(GetParam(), valid)) << sample;
    for (int trial = 0; trial < 400; ++trial) {
      const std::string text = damaged(valid, random);
      ASSERT_NO_THROW(++refused_and_accepted[try_reader(GetParam(), text) ? 1 : 0]) << text;
    }
  }
  EXPECT_GT(std::ranges::min(refused_and_accepted), 20);
}

INSTANTIATE_TEST_SUITE_P(Each, Reader, ::testing::ValuesIn(kReaders));

}  // namespace
}  // namespace attncheck::testing
