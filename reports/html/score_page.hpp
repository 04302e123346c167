#pragma once

#include "reports/score_table.hpp"

namespace attncheck {

// index.html of score.
std::string score_page(const ScoreResult& score);

}  // namespace attncheck
