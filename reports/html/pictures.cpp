#include "reports/html/pictures.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "fuzz/case/statement.hpp"
#include "reports/html/charts.hpp"

namespace attncheck {
namespace {

struct Shade {
  char letter;
  std::string style, meaning;
};

using Shades = std::vector<Shade>;

Shades error_shades() {
  const auto& steps = Picture::kErrorSteps;
  Shades shades;
  for (size_t level = 0; level <= steps.size(); ++level) {
    shades.push_back({static_cast<char>('0' + level), fmt::format("error{}", level),
                      level == steps.size()
                          ? fmt::format("over {:g}", steps.back())
                          : fmt::format("{:g} to {:g}", level == 0 ? 0 : steps[level - 1], steps[level])});
  }
  shades.push_back({Picture::kNotFinite, "not-finite", "NaN or infinite"});
  shades.push_back({Picture::kUnwritten, "unwritten", "never written"});
  shades.push_back({Picture::kNotJudged, "not-judged", "not in the sample"});
  return shades;
}

Shades mask_shades() {
  return {{Picture::kVisible, "visible", "visible"},
          {Picture::kMixed, "mixed", "partly visible"},
          {Picture::kHidden, "hidden", "hidden"},
          {Picture::kExtra, "extra", "seen, but should be hidden"},
          {Picture::kMissing, "missing", "not seen, but should be"},
          {Picture::kPhantom, "phantom", "seen, though past the last key"},
          {Picture::kNotFinite, "not-finite", "the probe gave no number"}};
}

// The space that a picture is drawn in, in elements. Pictures that share one can be compared by eye.
struct Axis {
  int64_t size, step, shard;

  // A kernel's own tiles are not known, so the edges are drawn at a usual size that suits the picture.
  int64_t tile() const {
    int64_t length = 16;
    while (size > 8 * length) length *= 2;
    return length;
  }

  bool shows_shards() const { return shard > 0 && shard < size && size / shard <= 64; }

  std::vector<int64_t> edges_every(int64_t length, int64_t restart) const {
    std::vector<int64_t> edges;
    for (int64_t start = 0; start < size; start += restart) {
      for (int64_t at = start + length; at < std::min(size, start + restart); at += length)
        edges.push_back(at);
    }
    return edges;
  }

  std::vector<int64_t> cell_edges() const {
    return size <= 40 ? edges_every(step, size) : std::vector<int64_t>();
  }
  // Each shard's tiles start anew.
  std::vector<int64_t> tile_edges() const { return edges_every(tile(), shows_shards() ? shard : size); }
  std::vector<int64_t> shard_edges() const {
    return shows_shards() ? edges_every(shard, size) : std::vector<int64_t>();
  }

  int64_t pixels(int64_t most) const { return std::min(size * 22, most); }
};

struct Frame {
  Axis rows, columns;
};

Frame frame_of(const Picture& picture) {
  return {{picture.rows, picture.row_step, picture.row_shard},
          {picture.columns, picture.column_step, picture.column_shard}};
}

// One path for each shade, of runs of cells.
Html cells(const Picture& picture, const Shades& shades) {
  Html paths;
  for (const Shade& shade : shades) {
    std::string outline;
    int64_t top = 0;
    for (const std::string& row : picture.cells) {
      for (size_t first = row.find(shade.letter); first != std::string::npos;) {
        const size_t end = std::min(row.find_first_not_of(shade.letter, first), row.size());
        const int64_t left = static_cast<int64_t>(first) * picture.column_step;
        const int64_t right = std::min(static_cast<int64_t>(end) * picture.column_step, picture.columns);
        outline += fmt::format("M{} {}H{}v{}H{}z", left, top, right, picture.row_step, left);
        first = row.find(shade.letter, end);
      }
      top += picture.row_step;
    }
    if (!outline.empty())
      paths +=
          html(R"(<path class="{}" d="{}"><title>{}</title></path>)", shade.style, outline, shade.meaning);
  }
  return paths;
}

Html edges(const Frame& frame, const char* style, std::vector<int64_t> (Axis::*which)() const) {
  std::string lines;
  for (const int64_t row : (frame.rows.*which)()) lines += fmt::format("M0 {}H{}", row, frame.columns.size);
  for (const int64_t column : (frame.columns.*which)())
    lines += fmt::format("M{} 0V{}", column, frame.rows.size);
  return lines.empty() ? Html() : html(R"(<path class="{}" d="{}"/>)", style, lines);
}

Html axis_ends(const Axis& axis, const char* noun) {
  if (axis.size == 1) return html(R"(<div class="ends"><span>{} 0</span></div>)", noun);
  return html(R"(<div class="ends"><span>{} 0</span><span>{}</span></div>)", noun, axis.size - 1);
}

// The ends of a narrow picture would run into each other.
Html column_ends(const Axis& axis, const char* noun) {
  if (axis.size == 1 || axis.size > 4) return axis_ends(axis, noun);
  return html(R"(<div class="ends"><span>{}s 0 to {}</span></div>)", noun, axis.size - 1);
}

bool shows_slots(const Picture& picture) { return picture.kind >= Picture::Kind::kExpectedSlots; }

// Axis 2 has the rows, and axis 3 the columns.
const char* noun_of(const Picture& picture, size_t axis) {
  if (shows_slots(picture) && axis == 3) return "slot";
  const auto* const output = std::ranges::find(kOutputs, picture.output, &Output::name);
  return axis_name((output != kOutputs.end() ? output->dims : kForEachPair)[axis]);
}

Html figure(const Picture& picture, const Frame& frame, const Shades& shades) {
  const bool is_error = picture.kind == Picture::Kind::kError;
  const bool is_expected =
      picture.kind == Picture::Kind::kExpectedMask || picture.kind == Picture::Kind::kExpectedSlots;
  const std::string name = is_error ? picture.output : is_expected ? "Expected" : "Observed";
  return html(
      R"(<figure><figcaption><b>{0}</b>{1}</figcaption><div class="plot" style="--width:{2}px;--height:{3}px">{4})"
      R"(<svg role="img" aria-label="{0}" viewBox="0 0 {5} {6}" preserveAspectRatio="none">{7}</svg>{8}</div></figure>)"
      "\n",
      name, fmt::format(" batch {}, head {}", picture.batch, picture.head),
      frame.columns.pixels(is_error ? 264 : 220), frame.rows.pixels(220),
      axis_ends(frame.rows, noun_of(picture, 2)), frame.columns.size, frame.rows.size,
      cells(picture, shades) + edges(frame, "cell-edges", &Axis::cell_edges) +
          edges(frame, "tile-edges", &Axis::tile_edges) + edges(frame, "shard-edges", &Axis::shard_edges),
      column_ends(frame.columns, noun_of(picture, 3)));
}

// How to read the lines of a group's frames.
class Notes {
 public:
  void add(const Axis& axis, const char* noun) {
    if (!axis.tile_edges().empty()) tiles_.insert(counted(axis.tile(), noun));
    if (axis.shows_shards()) shards_.insert(counted(axis.shard, noun));
    pooled_ = pooled_ || axis.step > 1;
  }

  std::string text(const char* parts) const {
    std::string text;
    if (!tiles_.empty()) text += fmt::format(" Dotted lines mark tiles of {}.", fmt::join(tiles_, " and "));
    if (!shards_.empty())
      text += fmt::format(" Solid lines mark {} of {}.", parts, fmt::join(shards_, " and "));
    return pooled_ ? text + " A cell shows the worst of its elements." : text;
  }

 private:
  std::set<std::string> tiles_, shards_;
  bool pooled_ = false;
};

Html group(const char* title, const std::vector<Picture>& pictures, const Shades& shades,
           const std::string& remark) {
  if (pictures.empty()) return {};
  const bool masks = pictures.front().kind != Picture::Kind::kError;
  Html figures;
  Notes notes;
  std::string letters;
  for (const Picture& picture : pictures) {
    const Frame frame = frame_of(masks ? pictures.back() : picture);
    figures += figure(picture, frame, shades);
    notes.add(frame.rows, noun_of(picture, 2));
    notes.add(frame.columns, noun_of(picture, 3));
    for (const std::string& row : picture.cells) letters += row;
  }
  std::vector<std::pair<std::string, std::string>> keys;
  for (const Shade& shade : shades) {
    if (letters.find(shade.letter) != std::string::npos) keys.emplace_back(shade.style, shade.meaning);
  }
  return html(
      R"(<div class="picture-group"><h4>{}</h4><div class="picture-row">{}</div>{}<p class="label">{}{}</p></div>)",
      title, figures, legend(keys), remark, notes.text(shows_slots(pictures.front()) ? "pages" : "shards"));
}

const char* mask_remark(const Picture& expected, const Picture& observed) {
  if (expected.cells == observed.cells) return "The masks agree.";
  return observed.fits
             ? "The observed mask accounts for the forward results."
             : "The observed mask does not account for the results: the fault may have bent the probes.";
}

}  // namespace

Html pictures_html(const std::vector<Picture>& pictures) {
  std::vector<Picture> errors, masks, slots;
  for (const Picture& picture : pictures)
    (picture.kind == Picture::Kind::kError ? errors
     : shows_slots(picture)                ? slots
                                           : masks)
        .push_back(picture);
  Html groups = group("Error over bound", errors, error_shades(), "Above 1 is wrong.");
  if (!masks.empty())
    groups +=
        group("Mask, read back with probes", masks, mask_shades(), mask_remark(masks.front(), masks.back()));
  if (!slots.empty())
    groups += group("Slots, read back with probes", slots, mask_shades(), slots.front().output + ".");
  return groups.empty() ? Html() : html("<div class=\"pictures\">\n{}</div>\n", groups);
}

}  // namespace attncheck
