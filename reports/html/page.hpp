// The frame and the furniture of every index.html. A page is one file, with no script and nothing to fetch.
#pragma once

#include <cstdint>
#include <vector>

#include "reports/html/markup.hpp"

namespace attncheck {

enum class Tone : uint8_t { kPlain, kGood, kBad, kWarning };

struct Page {
  std::string verdict;  // a word or two: "PASS"
  Tone tone = Tone::kPlain;
  std::string title, subtitle;
  Html body{};
};

std::string page_text(const Page& page);

// `lead` says how to read the body. Nothing, if the body is empty.
Html section(const std::string& title, const std::string& lead, const Html& body);

// A titled box. Boxes inside columns() stand side by side where the screen is wide enough.
Html panel(const std::string& title, const Html& body);
Html columns(const Html& panels);

// What a reader must not miss.
Html notice(Tone tone, const std::string& text);

struct Figure {
  std::string value, label;
  Tone tone = Tone::kPlain;
};

Html key_figures(const std::vector<Figure>& figures);

// A heading that starts with '>' aligns its column to the right. Nothing, if there is no row.
Html table(const std::vector<std::string>& headings, const std::vector<std::vector<Html>>& rows);

Html facts(const std::vector<std::pair<std::string, std::string>>& names_and_values);

// A line that one click selects, for pasting.
Html copyable(const std::string& label, const std::string& line);

}  // namespace attncheck
