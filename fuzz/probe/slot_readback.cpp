#include "fuzz/probe/slot_readback.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "fuzz/case/fields.hpp"
#include "fuzz/probe/explain.hpp"
#include "fuzz/probe/misindexing.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/relatives.hpp"
#include "fuzz/protocol/errors.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

using SlotSet = std::set<Index>;

// One query of one head, whose slots are not the right ones.
struct Misread {
  Index b, h, i;
  SlotSet wanted, used;
  SlotSet repeated{};  // of the used ones

  SlotSet extra() const { return without(used, wanted); }
  SlotSet missing() const { return without(wanted, used); }

  static SlotSet without(SlotSet slots, const SlotSet& others) {
    std::erase_if(slots, [&](Index slot) { return others.contains(slot); });
    return slots;
  }
};

class SlotReading {
 public:
  // With equal scores and a V that is one-hot by slot, O holds each slot's weight.
  SlotReading(Runner& runner, const AttentionEvidence& evidence)
      : c_(plainly_filled(evidence.subject)),
        problem_(with_equal_scores(evidence.problem)),
        stored_(c_, without_gradients(problem_)) {
    const Index slots = stored_.key_slots().count(), channels = problem_.v.columns();
    if (c_.kv_storage == Storage::kDense || ceil_div(slots, channels) > kMostProbeCalls) return;
    Tensor<float> weights({c_.batch, c_.heads, c_.q_len, slots});
    for (Index first = 0; first < slots; first += channels) {
      const Index count = std::min(channels, slots - first);
      const auto mark = [&](const Slots& places, Tensor<float>& v) {
        std::ranges::fill(v.values(), 0.0F);
        for_each_row({1, v.heads(), count, 1},
                     [&](Index, Index h, Index n) { places.row(v, first + n, h)[n] = 1; });
      };
      const Tensor<float> out = runner.attention(c_, problem_, false, {.change_v = mark}).results.out;
      for_each_row(out.shape(), [&](Index b, Index h, Index i) {
        std::copy_n(out.row(b, h, i), count, weights.row(b, h, i) + first);
      });
    }
    for_each_row(weights.shape(), [&](Index b, Index h, Index i) {
      if (i >= problem_.q_len(b) || (h > 0 && h < c_.heads - 1)) return;
      const float least = std::ranges::min(std::span(weights.row(b, h, i), static_cast<size_t>(slots)), {},
                                           [](float weight) { return weight > 0 ? weight : kInfinity; });
      Misread& row = rows_.emplace_back(Misread{b, h, i, wanted_slots(b, h, i), {}});
      for (Index slot = 0; slot < slots; ++slot) {
        is_readable_ = is_readable_ && std::isfinite(weights(b, h, i, slot));
        if (weights(b, h, i, slot) > 0) row.used.insert(slot);
        if (least > 0 && weights(b, h, i, slot) > 1.25F * least) row.repeated.insert(slot);
      }
    });
  }

  std::vector<Misread> misreads() const {
    std::vector<Misread> wrong;
    std::ranges::copy_if(rows_, std::back_inserter(wrong),
                         [&](const Misread& row) { return is_readable_ && row.used != row.wanted; });
    return wrong;
  }

  // The first kind of mistake that accounts for every misread row. On a page or two, any other lookup fits.
  Statement rule(bool tries_lookups = true) const {
    const std::vector<Misread> wrong = misreads();
    const auto always = [&](const auto& test) { return std::ranges::all_of(wrong, test); };
    const auto each_of = [](const SlotSet& slots, const auto& test) {
      return !slots.empty() && std::ranges::all_of(slots, test);
    };
    const auto reads_only = [&](const auto& is_such) {
      return always([&](const Misread& row) {
        return row.missing().empty() &&
               each_of(row.extra(), [&](Index slot) { return is_such(row.b, slot); });
      });
    };
    const auto misses_only = [&](const auto& is_such) {
      return always([&](const Misread& row) {
        return each_of(row.missing(), [&](Index slot) { return is_such(row.b, slot); });
      });
    };
    if (wrong.empty()) return {};
    if (!c_.is_paged()) {
      if (reads_only([&](Index, Index slot) { return owner_of(slot) < 0; })) return "reads-spare-tokens"_id;
      const bool strays =
          std::ranges::any_of(wrong, [&](const Misread& row) { return has_foreign_slot(row); });
      if (!strays) return {};
      const Statement start = wrong_start(wrong);
      return start ? start : "reads-other-sequence"_id;
    }
    const Index size = c_.page_size;
    const PageTable& table = stored_.pool().table;
    const auto on_last_page = [&](Index b, Index slot) {
      return !table[b].empty() && slot / size == table[b].back();
    };
    if (c_.key_indices) {
      const auto at_an_end = [&](Index, Index slot) {
        return slot == 0 || slot == stored_.key_slots().count() - 1;
      };
      if (reads_only(at_an_end)) return "minus-one-is-a-slot"_id;
    }
    if (reads_only([&](Index b, Index slot) { return on_last_page(b, slot) && !owns(b, slot); }))
      return "reads-page-tail"_id;
    if (reads_only([&](Index b, Index slot) { return !owns(b, slot); })) return "reads-unused-entries"_id;
    for (const auto& [id, page_for] : table_mistakes()) {
      if (tries_lookups && std::ranges::all_of(rows_, [&, pages = page_for](const Misread& row) {
            return row.used == moved(row, pages);
          }))
        return id;
    }
    if (Statement lookup = c_.key_indices || !tries_lookups ? Statement() : other_lookup(wrong))
      return lookup;
    if (Statement cut = c_.key_indices ? list_cut_short(wrong) : Statement()) return cut;
    if (always([](const Misread& row) { return row.extra().empty() && row.repeated.empty(); })) {
      // At either end of a sequence, a mask could hide that page.
      const auto has_it_inside = [&](const Misread& row) {
        return !row.used.empty() && table[row.b].front() != 0 && table[row.b].back() != 0;
      };
      return misses_only([&](Index, Index slot) { return id_of(slot) == 0; }) &&
                     std::ranges::any_of(wrong, has_it_inside)
                 ? Statement("page-zero-unread"_id)
                 : Statement();
    }
    const bool strays = std::ranges::any_of(wrong, [&](const Misread& row) { return has_foreign_slot(row); });
    const bool is_moved = strays || always([](const Misread& row) { return !row.missing().empty(); });
    if (const Statement lookup = is_moved ? wrong_lookup(wrong) : Statement()) return lookup;
    return strays ? Statement("reads-foreign-slots"_id) : Statement();
  }

  Statement example() const {
    const Misread row = misreads().front();
    Statements parts;
    if (const SlotSet extra = row.extra(); !extra.empty()) parts.emplace_back("uses-slots"_id, named(extra));
    if (const SlotSet missing = row.missing(); !missing.empty())
      parts.emplace_back("misses-slots"_id, named(missing));
    return {"slots-read-back"_id, row.i, row.b, parts};
  }

  std::vector<Picture> pictures() const {
    const std::vector<Misread> wrong = misreads();
    const Index slots = stored_.key_slots().count();
    if (wrong.empty() || slots > Picture::kMostCells * 8 ||
        problem_.q_len(wrong.front().b) > Picture::kMostCells)
      return {};
    Picture expected;
    expected.kind = Picture::Kind::kExpectedSlots;
    expected.batch = wrong.front().b;
    expected.rows = problem_.q_len(expected.batch);
    expected.columns = slots;
    expected.column_shard = c_.is_paged() ? c_.page_size : 0;
    expected.output = table_text(expected.batch);
    Picture observed = expected;
    observed.kind = Picture::Kind::kObservedSlots;
    for (const Misread& row : rows_) {
      if (row.b != expected.batch || row.h != wrong.front().h) continue;
      std::string& wanted = expected.cells.emplace_back(slots, Picture::kHidden);
      for (const Index slot : row.wanted) wanted[slot] = Picture::kVisible;
      std::string& used = observed.cells.emplace_back(wanted);
      for (const Index slot : row.extra()) used[slot] = Picture::kExtra;
      for (const Index slot : row.missing()) used[slot] = Picture::kMissing;
    }
    return {expected, observed};
  }

 private:
  using PageFor = std::function<Index(Index b, Index n)>;

  static Case plainly_filled(Case c) {
    c.unused_keys = MaskedKeys::kPlain;
    return c;
  }

  static const AttentionProblem& without_gradients(AttentionProblem& problem) {
    problem.d_out = problem.d_lse = {};
    return problem;
  }

  SlotSet wanted_slots(Index b, Index h, Index i) const {
    std::vector<uint8_t> visible(static_cast<size_t>(c_.kv_len));
    visible_keys(problem_, b, h, i, visible);
    SlotSet slots;
    for (Index n = 0; n < stored_.sequences()[b].cached; ++n) {
      if (visible[n] != 0) slots.insert(stored_.key_slots().of[b][n]);
    }
    return slots;
  }

  bool owns(Index b, Index slot) const { return std::ranges::count(stored_.key_slots().of[b], slot) > 0; }

  Index owner_of(Index slot) const {
    for (Index b = 0; b < c_.batch; ++b) {
      if (owns(b, slot)) return b;
    }
    return -1;
  }

  bool has_foreign_slot(const Misread& row) const {
    return !std::ranges::all_of(row.used, [&](Index slot) { return owns(row.b, slot); });
  }

  Index id_of(Index slot) const { return stored_.pool().ids[slot / c_.page_size]; }

  // Whether each sequence's packed keys are all read from some other place.
  Statement wrong_start(const std::vector<Misread>& wrong) const {
    Statement found;
    for (const Misread& row : wrong) {
      if (row.used.empty() || row.wanted.empty()) continue;
      const Index shift = *row.used.begin() - *row.wanted.begin(),
                  start = stored_.key_slots().of[row.b].front();
      SlotSet shifted;
      for (const Index slot : row.wanted) {
        if (slot + shift < stored_.key_slots().count()) shifted.insert(slot + shift);
      }
      if (shifted != row.used) return {};
      if (!found && shift != 0) found = {"wrong-key-start"_id, row.b, start + shift, start};
    }
    return found;
  }

  // Whether each query uses just the first entries of its list.
  Statement list_cut_short(const std::vector<Misread>& wrong) const {
    const OperandValues lists =
        std::ranges::find(stored_.tensors(), std::string_view("key_indices"), &StoredTensor::name)->values;
    const Index width = lists.shape[3];
    bool at_minus_one = true;
    for (const Misread& row : wrong) {
      Index token = row.i;
      for (Index b = 0; b < row.b; ++b)
        token += c_.q_storage == Storage::kPacked ? problem_.q_len(b) : c_.q_len;
      const std::span list(static_cast<const int32_t*>(lists.data) + token * width,
                           static_cast<size_t>(width));
      SlotSet used;
      for (const Index slot : row.used) used.insert(id_of(slot) * c_.page_size + slot % c_.page_size);
      const auto end =
          std::ranges::find_if(list, [&](int32_t slot) { return slot >= 0 && !used.contains(slot); });
      if (std::count_if(list.begin(), end, [](int32_t slot) { return slot >= 0; }) != std::ssize(used))
        return {};
      at_minus_one = at_minus_one && std::ranges::find(list, -1) - list.begin() == std::ssize(used);
    }
    return at_minus_one ? "list-ends-at-minus-one"_id : "list-cut-short"_id;
  }

  // Whether the slots that stand in for the missing ones have their pages, or their places on a page.
  Statement wrong_lookup(const std::vector<Misread>& wrong) const {
    const Index size = c_.page_size;
    const PageTable& table = stored_.pool().table;
    const auto stand_ins = [](const Misread& row) {
      return row.extra().empty() ? row.repeated : row.extra();
    };
    const auto all_share = [&](Index (*part)(Index slot, Index size)) {
      return std::ranges::all_of(wrong, [&](const Misread& row) {
        const SlotSet missing = row.missing();
        return std::ranges::all_of(stand_ins(row), [&](Index slot) {
          return std::ranges::any_of(missing,
                                     [&](Index other) { return part(slot, size) == part(other, size); });
        });
      });
    };
    const auto shown = std::ranges::find_if(
        wrong, [&](const Misread& row) { return !stand_ins(row).empty() && !row.missing().empty(); });
    if (shown == wrong.end() || c_.key_indices) return {};
    if (all_share([](Index slot, Index width) { return slot / width; })) return "wrong-place-on-page"_id;
    if (!all_share([](Index slot, Index width) { return slot % width; })) return {};
    for (const Index step : {1, -1}) {
      const PageFor neighbour = [&](Index b, Index n) { return table[b][n] + step; };
      const auto is_off = [&](const Misread& row) {
        return Misread::without(row.used, moved(row, neighbour)).empty();
      };
      if (wrong.size() > 2 && std::ranges::all_of(wrong, is_off)) return "page-id-off-by-one"_id;
    }
    const SlotSet missing = shown->missing();
    const std::vector<Index>& own = table[shown->b];
    const auto entry = std::ranges::find_if(own, [&](Index page) {
      return std::ranges::any_of(missing, [&](Index slot) { return slot / size == page; });
    });
    const auto entry_of = [&](Index slot) -> std::pair<Index, Index> {
      for (Index step = 0; step < c_.batch; ++step) {
        const Index b = (shown->b + step) % c_.batch,
                    n = std::ranges::find(table[b], slot / size) - table[b].begin();
        if (n < std::ssize(table[b])) return {b, n};
      }
      return {c_.batch, 0};
    };
    const Index read = std::ranges::min(stand_ins(*shown), {}, entry_of);
    const auto [b, n] = entry_of(read);
    const Statement example{
        "page-in-place-of"_id, shown->b,
        entry - own.begin(),   stored_.pool().ids[*entry],
        id_of(read),           b < c_.batch ? Statement("which-is-entry"_id, b, n) : Statement()};
    return {"wrong-page"_id, Statement("example"_id, example)};
  }

  // The first way to index the table, the page or the keys under which each row has the slots that it used.
  Statement other_lookup(const std::vector<Misread>& wrong) const {
    if (std::ranges::all_of(wrong,
                            [](const Misread& row) { return row.extra().empty() && row.repeated.empty(); }))
      return {};
    const OperandValues ids =
        std::ranges::find(stored_.tensors(), std::string_view("page_table"), &StoredTensor::name)->values;
    const std::vector<Index>& pool = stored_.pool().ids;
    const Index size = c_.page_size, width = ids.shape[3];
    const auto slot_at = [&](Index entry, Index place) -> Index {
      if (entry < 0 || entry >= c_.batch * width) return -1;
      const auto page = std::ranges::find(pool, static_cast<const int32_t*>(ids.data)[entry]);
      return page != pool.end() ? (page - pool.begin()) * size + place : -1;
    };
    // Where there is no such slot, the kernel may use any.
    const auto fits = [&](const std::function<Index(Index b, Index n)>& slot_for) {
      Index known = 0, unknown = 0;
      const bool agrees = std::ranges::all_of(rows_, [&](const Misread& row) {
        const std::vector<Index>& own = stored_.key_slots().of[row.b];
        SlotSet slots, twice;
        Index outside = 0;
        for (Index n = 0; n < std::ssize(own); ++n) {
          if (!row.wanted.contains(own[n])) continue;
          const Index slot = slot_for(row.b, n);
          if (slot < 0 || slot >= stored_.key_slots().count())
            ++outside;
          else if (!slots.insert(slot).second)
            twice.insert(slot);
        }
        if (row.used != row.wanted) {
          known += std::ranges::count_if(
              slots, [&](Index slot) { return !row.wanted.contains(slot) || twice.contains(slot); });
          unknown += outside;
        }
        return std::ranges::includes(row.used, slots) &&
               std::ssize(row.used) <= std::ssize(slots) + outside &&
               (outside > 0 || std::ranges::includes(twice, row.repeated));
      });
      return agrees && known > 0 && known >= unknown;
    };
    const auto freed = [&](Index b) { return keys_in_reach(problem_, b, 0).first / size; };
    if (fits([&](Index b, Index n) { return slot_at(b * width + n / size - freed(b), n % size); }))
      return "entries-from-window"_id;
    Extents entries(c_, {Dim::kBatch, Dim::kNone, Dim::kNone, Dim::kNone}, {c_.batch, 1, 1, width});
    entries.axes = {"row", "", "", "column"};
    for (const Misindexing& each : misindexings(entries)) {
      if (fits([&](Index b, Index n) {
            return slot_at(each.offset(entries, {{b, 0, 0, n / size}}), n % size);
          }))
        return {"differs"_id, "page_table", Statement("indexed-wrongly"_id, each.how)};
    }
    for (Index other = 1; other <= 2 * width + 8; ++other) {
      if (fits([&](Index b, Index n) { return slot_at(b * other + n / size, n % size); }))
        return {"table-width"_id, other, width};
    }
    for (Index other = 1; other <= 256; other *= 2) {
      if (fits([&](Index b, Index n) { return slot_at(b * width + n / other, n % size); }) ||
          fits([&](Index b, Index n) { return slot_at(b * width + n / other, n % other); }))
        return {"entry-from-other-size"_id, other, size};
      if (fits([&](Index b, Index n) { return slot_at(b * width + n / size, n % other); }))
        return {"slot-from-other-size"_id, other, size};
      if (fits([&](Index b, Index n) { return slot_at(b * width + n / other * other / size, n % size); }) ||
          fits([&](Index b, Index n) {
            return slot_at(b * width + n / other * other / size, n - n / other * other / size * size);
          }))
        return {"page-once-for-tile"_id, other, size};
    }
    if (fits([&](Index b, Index n) { return slot_at(b * width + n / size, n); }))
      return "slot-is-position"_id;
    const Extents keys(c_, {Dim::kBatch, Dim::kNone, Dim::kNone, Dim::kKeys}, {c_.batch, 1, 1, c_.kv_len});
    for (const Misindexing& each : misindexings(keys)) {
      const auto slot_for = [&](Index b, Index n) {
        const Index key = each.offset(keys, {{b, 0, 0, n}}) - b * c_.kv_len;
        return key < 0 || key >= width * size ? -1 : slot_at(b * width + key / size, key % size);
      };
      if (fits(slot_for)) return {"differs"_id, "cache", Statement("indexed-wrongly"_id, each.how)};
    }
    return {};
  }

  // Each gives the place in the pool of a sequence's n-th page.
  std::vector<std::pair<StatementId, PageFor>> table_mistakes() const {
    const PageTable& table = stored_.pool().table;
    const auto entry = [&table](Index b, Index n) { return n < std::ssize(table[b]) ? table[b][n] : -1; };
    const auto first_of = [&table](Index b) {
      Index pages = 0;
      for (Index earlier = 0; earlier < b; ++earlier) pages += std::ssize(table[earlier]);
      return pages;
    };
    return {{"pages-taken-as-consecutive"_id, [=](Index b, Index n) { return entry(b, 0) + n; }},
            {"table-ignored"_id, [=](Index b, Index n) { return first_of(b) + n; }},
            {"first-row-of-table"_id, [=](Index, Index n) { return entry(0, n); }},
            {"first-page-repeated"_id, [=](Index b, Index) { return entry(b, 0); }}};
  }

  SlotSet moved(const Misread& row, const PageFor& page_for) const {
    const std::vector<Index>& own = stored_.key_slots().of[row.b];
    SlotSet slots;
    for (Index n = 0; n < std::ssize(own); ++n) {
      if (row.wanted.contains(own[n]))
        slots.insert((page_for(row.b, n / c_.page_size) * c_.page_size + n % c_.page_size) %
                     stored_.key_slots().count());
    }
    return slots;
  }

  // The first few runs of neighbours.
  Statements named(const SlotSet& slots) const {
    constexpr size_t kMostRuns = 3;
    const Index size = c_.is_paged() ? c_.page_size : stored_.key_slots().count();
    Statements runs;
    for (auto first = slots.begin(); first != slots.end();) {
      if (runs.size() == kMostRuns) {
        runs.emplace_back("more"_id, Index{std::distance(first, slots.end())});
        break;
      }
      const auto last = std::adjacent_find(first, slots.end(),
                                           [&](Index a, Index b) { return b != a + 1 || b % size == 0; });
      const Index from = *first % size, to = (last == slots.end() ? *slots.rbegin() : *last) % size;
      const char* const noun = c_.is_paged() ? "slot" : "token";
      const Statement run = from == to ? Statement("index"_id, noun, from)
                                       : Statement("indices"_id, noun, Statement("run"_id, from, to));
      runs.push_back(c_.is_paged() ? Statement("of-page"_id, run, id_of(*first)) : run);
      first = last == slots.end() ? last : std::next(last);
    }
    return runs;
  }

  std::string table_text(Index b) const {
    const std::vector<Index>& own = stored_.key_slots().of[b];
    if (!c_.is_paged())
      return own.empty()
                 ? ""
                 : fmt::format("cu_seqlens_k[{}:{}] = [{}, {}]", b, b + 2, own.front(), own.back() + 1);
    std::vector<Index> row;
    for (const Index place : stored_.pool().table[b]) row.push_back(stored_.pool().ids[place]);
    return fmt::format("page_table[{}] = [{}], kv_lens[{}] = {}; pages drawn: {}", b, fmt::join(row, ", "), b,
                       problem_.kv_len(b), fmt::join(stored_.pool().ids, ", "));
  }

  const Case c_;
  AttentionProblem problem_;
  const StoredAttention stored_;
  std::vector<Misread> rows_;
  bool is_readable_ = true;
};

// The shrunk case may have a single page, on which many mistakes agree.
std::optional<AttentionEvidence> with_more_pages(Runner& runner, const AttentionEvidence& failure) {
  for (const auto& [more_sequences, other_settings] : {std::pair{2, true}, {2, false}, {0, false}}) {
    Case c = failure.subject;
    if (other_settings && c.page_table != Pages::kShared) {
      c.page_size = std::max<Index>(c.page_size, 4);
      c.listed_pages.clear();
      if (c.window_left < 16)
        c.window_left = c.window_left ? std::optional(*c.window_left + 13) : std::nullopt;
    }
    const Index more = c.is_paged() ? std::max<Index>(40, 4 * c.page_size) : 8;
    c.kv_len += more;
    for (Index& length : c.listed_kv_lens) length += length > 0 ? more : 0;
    if (!runner.declaration().attention.has(ATTNCHECK_CROSS)) c.q_len = c.kv_len;
    c.batch += more_sequences;
    // With equal lengths, what follows from a length looks like a constant.
    if (other_settings && c.kv_lens == KvLens::kNone && c.is_paged()) c.kv_lens = KvLens::kUneven;
    if (c.page_table < Pages::kShared) c = with_field(c, field_named("page_table"), std::string("shuffled"));
    if (c.page_table == Pages::kShuffled) c.listed_pages.clear();
    for (const Index channels : {16, 0}) {
      Case wider = c;
      wider.head_dim += channels;
      wider.v_head_dim += channels;
      std::optional<AttentionEvidence> piece =
          small_enough(wider) ? observe_attention(runner, wider) : std::nullopt;
      if (piece && wrong_outputs(*piece)[kOutIndex]) return piece;
      if (piece) break;
    }
  }
  return std::nullopt;
}

}  // namespace

bool has_storage_to_probe(const Runner& runner, const AttentionEvidence& failure) {
  const Case& c = failure.subject;
  return (!c.is_dense() || c.new_keys || c.graph || c.shared_rows) && !runner.spoiled() && !c.primed &&
         small_enough(c) && first_wrong_output(failure) < kOutputs.size();
}

Diagnosis misread_slots(Runner& runner, const AttentionEvidence& failure) {
  const SlotReading reading(runner, failure);
  if (reading.misreads().empty()) return {};
  const std::optional<AttentionEvidence> larger = with_more_pages(runner, failure);
  const Case& c = failure.subject;
  Diagnosis found = reading.rule(larger || !c.is_paged() || c.batch * c.kv_len > 2 * c.page_size);
  if (larger) {
    const SlotReading more(runner, *larger);
    // Of one rule, the shrunk case has the example that the reader can follow.
    if (const Statement rule = more.rule(); !more.misreads().empty() && rule.id != found.cause.id)
      found = rule;
  }
  if (found.cause && !found.cause.is("wrong-page"_id) && !found.cause.is("wrong-key-start"_id))
    found.lines.push_back(reading.example());
  return found;
}

std::vector<Picture> draw_slots(Runner& runner, const AttentionEvidence& failure) {
  try {
    return has_storage_to_probe(runner, failure) ? SlotReading(runner, failure).pictures()
                                                 : std::vector<Picture>();
  } catch (const CutShort&) {
    return {};
  }
}

}  // namespace attncheck
