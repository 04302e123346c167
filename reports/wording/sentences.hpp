#pragma once

#include <map>
#include <string_view>

namespace attncheck {

// By id. {0} is the first parameter, and a list reads "a, b and c". After a colon may follow:
// - for a name: noun ("the bias"), bare ("bias"), is ("The bias is"), plural, or a rounding's meaning or
// untested
// - for a number: s (a plural's ending), rough, or factor (with the digits that tell it from 1)
// - for a list: or, of ("a, of b"), semi ("a; b"), space ("a b"), or upper (with a capital)
const std::map<std::string_view, std::string_view>& sentences();
const std::map<std::string_view, std::string_view>& serving_sentences();
const std::map<std::string_view, std::string_view>& elementwise_sentences();
const std::map<std::string_view, std::string_view>& step_sentences();

struct Noun {
  std::string_view words;
  bool plural = false;
};

// By name. Any other name is its own noun.
const std::map<std::string_view, Noun>& nouns();

}  // namespace attncheck
