// Users' text stays text: kernel names, paths and error messages pass through here on their way out.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace attncheck {

// With control characters, direction overrides and bytes that are not UTF-8 written out as \xNN, so that
// nothing in it can drive a terminal, break a line or spoil an XML file. The other forms build on this one.
std::string printable(std::string_view text);

// One word of a POSIX shell command.
std::string shell_word(std::string_view text);

// For an element or a quoted attribute of XML or HTML.
std::string xml_text(std::string_view text);

// For a paragraph, a list item or a table cell of GitHub's or GitLab's Markdown.
std::string markdown_text(std::string_view text);

// The printable text, cut to about `most` bytes with "..." at the cut.
std::string shortened(std::string_view text, size_t most);

// 12345 as "12,345".
std::string with_commas(int64_t count);

// "1 case", "12,345 cases".
std::string counted(int64_t count, std::string_view noun);

}  // namespace attncheck
