#include "fuzz/protocol/statement_json.hpp"

#include <gtest/gtest.h>

#include <limits>

#include "reports/wording/wording.hpp"

namespace attncheck {
namespace {

TEST(StatementJson, NumbersThatAreNotFiniteKeepTheirWords) {
  using Limits = std::numeric_limits<double>;
  for (const double number : {0.25, Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN()}) {
    const Statement said{"about"_id, number};
    EXPECT_EQ(sentence_of(statement_from(Json::parse(statement_json(said).dump()))), sentence_of(said));
  }
}

}  // namespace
}  // namespace attncheck
