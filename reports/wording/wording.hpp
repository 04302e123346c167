// Puts statements into words.
#pragma once

#include "fuzz/case/statement.hpp"

namespace attncheck {

// With its remedy, if it has one. An id that has no sentence, as from a later release, stands for itself.
std::string sentence_of(const Statement& statement);

std::vector<std::string> sentences_of(const Statements& statements);

}  // namespace attncheck
