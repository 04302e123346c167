#include "fuzz/probe/slot_readback.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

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
      if (i >= problem_.q_len(b) || h > 0) return;
      Misread& row = rows_.emplace_back(Misread{b, h, i, wanted_slots(b, h, i), {}});
      for (Index slot = 0; slot < slots; ++slot) {
        is_readable_ = is_readable_ && std::isfinite(weights(b, h, i, slot));
        if (weights(b, h, i, slot) > 0) row.used.insert(slot);
      }
    });
  }

  std::vector<Misread> misreads() const {
    std::vector<Misread> wrong;
    std::ranges::copy_if(rows_, std::back_inserter(wrong),
                         [&](const Misread& row) { return is_readable_ && row.used != row.wanted; });
    return wrong;
  }

  // The first kind of mistake that accounts for every misread row.
  Statement rule() const {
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
      return strays ? Statement("reads-other-sequence"_id) : Statement();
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
    for (const int bits : {16, 15}) {
      if (c_.page_table == Pages::kHigh &&
          misses_only([&](Index, Index slot) { return id_of(slot) >> bits != 0; }))
        return {"page-id-too-narrow"_id, bits};
    }
    if (c_.page_table == Pages::kFar &&
        misses_only([&](Index, Index slot) { return id_of(slot) > size_of_near_pool(); }))
      return "pool-offset-too-narrow"_id;
    for (const auto& [id, page_for] : table_mistakes()) {
      if (always([&, pages = page_for](const Misread& row) { return row.used == moved(row, pages); }))
        return id;
    }
    const bool strays = std::ranges::any_of(wrong, [&](const Misread& row) { return has_foreign_slot(row); });
    if (strays) return "reads-foreign-slots"_id;
    const auto drops_last_page = [&](const Misread& row) {
      return row.extra().empty() &&
             std::ranges::none_of(row.used, [&](Index slot) { return on_last_page(row.b, slot); });
    };
    return size > 1 && misses_only(on_last_page) && always(drops_last_page) && depends_on_pages_
               ? Statement("drops-last-page"_id)
               : Statement();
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
      if (row.b != expected.batch) continue;
      std::string& wanted = expected.cells.emplace_back(slots, Picture::kHidden);
      for (const Index slot : row.wanted) wanted[slot] = Picture::kVisible;
      std::string& used = observed.cells.emplace_back(wanted);
      for (const Index slot : row.extra()) used[slot] = Picture::kExtra;
      for (const Index slot : row.missing()) used[slot] = Picture::kMissing;
    }
    return {expected, observed};
  }

  // A mask that is off by one may look like a page that is dropped, but does so on pages of any size.
  void set_depends_on_pages(bool depends) { depends_on_pages_ = depends; }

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
  Index size_of_near_pool() const { return 2 * std::ssize(stored_.pool().ids); }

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
        slots.insert(page_for(row.b, n / c_.page_size) * c_.page_size + n % c_.page_size);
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
  bool is_readable_ = true, depends_on_pages_ = false;
};

// Whether the same problem passes when it is stored that way. Nothing if the kernel does not take it so.
std::optional<bool> passes_when(Runner& runner, const AttentionEvidence& failure,
                                const std::function<void(Case&)>& change) {
  Case c = failure.subject;
  change(c);
  c = canonical(c);
  if (c == failure.subject || contradiction(c) != nullptr ||
      undeclared_field(runner.declaration(), c) != nullptr)
    return std::nullopt;
  return !judge_attention(failure.problem, failure.expected, runner.attention(c, failure.problem).results)
              .failed();
}

Diagnosis storage_cause(Runner& runner, const AttentionEvidence& failure) {
  const Case& c = failure.subject;
  const auto passes = [&](const std::function<void(Case&)>& change) {
    return passes_when(runner, failure, change);
  };
  if (passes([](Case& other) { other.graph = false; }) == true) return Statement("stale-in-graph"_id);
  SlotReading reading(runner, failure);
  reading.set_depends_on_pages(passes([](Case& other) { other.page_size = 1; }) != false &&
                               passes([](Case& other) { other.kv_storage = Storage::kDense; }) != false);
  Diagnosis found = is_gradient(first_wrong_output(failure)) ? Statement() : reading.rule();
  if (found.cause) {
    found.lines.push_back(reading.example());
    return found;
  }
  if (c.unused_keys == MaskedKeys::kNan &&
      passes([](Case& other) { other.unused_keys = MaskedKeys::kLarge; }) == true)
    return with_remedy("unused-nan-leaks"_id, "unused_keys=\"finite\"");
  // The others say what the kernel takes for granted.
  const std::initializer_list<std::pair<StatementId, void (*)(Case&)>> habits{
      {"unused-keys-leak"_id, [](Case& other) { other.unused_keys = MaskedKeys::kPlain; }},
      {"needs-valid-entries"_id, [](Case& other) { other.unused_entries = UnusedEntries::kValid; }},
      {"takes-maxima-as-tight"_id, [](Case& other) { other.max_slack = 0; }},
      {"takes-table-as-tight"_id, [](Case& other) { other.spare_entries = 0; }},
      {"takes-tokens-as-tight"_id, [](Case& other) { other.spare_tokens = 0; }},
      {"takes-pools-as-separate"_id, [](Case& other) { other.kv_pool = KvPool::kSeparate; }}};
  for (const auto& [id, change] : habits) {
    if (passes(change) == true) return Statement(id);
  }
  return {};
}

bool can_be_probed(const Runner& runner, const AttentionEvidence& failure) {
  const Case& c = failure.subject;
  return (!c.is_dense() || c.new_keys || c.graph) && !runner.spoiled() && !c.primed && small_enough(c) &&
         first_wrong_output(failure) < kOutputs.size();
}

}  // namespace

Diagnosis with_storage_cause(Runner& runner, const AttentionEvidence& failure, Diagnosis found) {
  if (!can_be_probed(runner, failure)) return found;
  try {
    Diagnosis better = storage_cause(runner, failure);
    if (!better.cause) return found;
    better.lines.insert(better.lines.begin(), found.lines.front());
    return better;
  } catch (const CutShort&) {
    return found;
  }
}

std::vector<Picture> draw_slots(Runner& runner, const AttentionEvidence& failure) {
  try {
    return can_be_probed(runner, failure) ? SlotReading(runner, failure).pictures() : std::vector<Picture>();
  } catch (const CutShort&) {
    return {};
  }
}

}  // namespace attncheck
