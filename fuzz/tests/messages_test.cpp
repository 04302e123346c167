#include "fuzz/protocol/messages.hpp"

#include <gtest/gtest.h>

namespace attncheck::testing {
namespace {

TEST(Messages, AWorkerOfAnotherVersionCanSaySo) {
  const Reply reply = decode_reply(
      R"({"kind": 4, "text": "this Python has attncheck 0.1.0", "spoiled": false, "may_compile": false,
          "verdict": [0, 0, "", "", [], ""]})");
  EXPECT_EQ(reply.kind, Reply::Kind::kUnavailable);
  EXPECT_EQ(reply.text, "this Python has attncheck 0.1.0");
}

}  // namespace
}  // namespace attncheck::testing
