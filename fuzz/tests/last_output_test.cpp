#include "fuzz/process/last_output.hpp"

#include <gtest/gtest.h>

namespace attncheck::testing {
namespace {

std::string times(int count, const std::string& text) {
  std::string result;
  for (int n = 0; n < count; ++n) result += text;
  return result;
}

TEST(LastOutput, KeepsTheMessageBeforeAStackTrace) {
  for (const std::string frame :
       {"    @     0x7f00000010  launch()\n", "frame #3: launch() + 0x9c (0x7f00000010)\n",
        " #12 0x00007f00000010 launch()\n", "./kernel.so(launch+0x9c)[0x7f00000010]\n"}) {
    EXPECT_EQ(last_output("the tile at 0x40 is\ttoo large\r\n" + times(60, frame)),
              "the tile at 0x40 is too large")
        << frame;
  }
}

TEST(LastOutput, KeepsFramesWhenNothingElseWasPrinted) {
  EXPECT_EQ(last_output("#0 0x10 inner()\n#1 0x20 outer()\n"), "#0 0x10 inner() #1 0x20 outer()");
  EXPECT_EQ(last_output(" \n\n"), "");
}

TEST(LastOutput, CutsLongTextBetweenCharacters) {
  EXPECT_EQ(last_output(times(400, "é") + "!"), "..." + times(299, "é") + "!");
}

}  // namespace
}  // namespace attncheck::testing
