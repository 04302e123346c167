// The new keys have random values, so each row of the cache tells whose it is.
#include "fuzz/probe/cache_readback.hpp"

#include "fuzz/inputs/inputs.hpp"
#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/relatives.hpp"
#include "fuzz/probe/slot_rules.hpp"
#include "fuzz/runner/appending.hpp"

namespace attncheck {
namespace {

// K's cache or V's, as codes, after a call that left it wrong.
class CacheReading {
 public:
  CacheReading(const Case& subject, AttentionProblem problem, const StorageVariation& variation,
               const WrongCache& wrong)
      : c(subject),
        p_(std::move(problem)),
        stored_(c, p_, variation),
        wrong_(wrong),
        of_v_(wrong.name == "v") {}

  // Each element of the new keys, by sequence, head, new key and channel.
  Quantity values() const {
    Quantity found(c, dims(Dim::kQueries, of_v_ ? Dim::kValueChannels : Dim::kChannels),
                   Tensor<double>(shape(c.q_len, wrong_.held.columns())));
    const DType type = c.kv_dtype.value_or(c.dtype);
    for_each_new_key([&](Index b, Index h, Index i, Index slot) {
      for (Index n = 0; n < wrong_.held.columns(); ++n) {
        const double held = row(wrong_.held, slot, h)[n];
        found.right(b, h, i, n) = row(wrong_.wanted, slot, h)[n];
        if (std::abs(held) < largest_finite(type) || held == found.right(b, h, i, n))
          found.readings.push_back({{{b, h, i, n}}, held, 1.01 * rounding_error(type, std::abs(held))});
      }
    });
    Tensor<double>& old =
        found.others.emplace_back(Statement("tensor"_id, "old-contents"), found.right).second;
    for_each_new_key([&](Index b, Index h, Index i, Index slot) {
      std::ranges::copy(row(wrong_.before, slot, h), old.row(b, h, i));
    });
    const auto scale = [&](const Tensor<float>& scales) {
      return [&](const Shape& at) { return scales(at[0], at[1], 0, 0); };
    };
    if (!p_.k_scale.empty()) {
      const Tensor<float>&own = of_v_ ? p_.v_scale : p_.k_scale, &other = of_v_ ? p_.k_scale : p_.v_scale;
      const auto divided_by = [&](Statement name, const std::function<double(const Shape&)>& divisor) {
        found.beside(std::move(name), [&](const Shape& at) {
          return found.right(at[0], at[1], at[2], at[3]) * scale(own)(at) / divisor(at);
        });
      };
      found.beside("rounded-before-scale"_id, [&](const Shape& at) {
        const double most = largest_finite(type),
                     value = found.right(at[0], at[1], at[2], at[3]) * scale(own)(at);
        return round_to(type, static_cast<float>(std::clamp(value, -most, most))) / scale(own)(at);
      });
      divided_by("value-unscaled"_id, [](const Shape&) { return 1; });
      divided_by("value-times-scale"_id, [&](const Shape& at) { return 1 / scale(own)(at); });
      divided_by({"value-over"_id, of_v_ ? "k_scale" : "v_scale"}, scale(other));
      divided_by({"value-over"_id, "scale-of-first-head"}, [&](const Shape&) { return own(0, 0, 0, 0); });
      found.beside({"tensor"_id, of_v_ ? "v_scale" : "k_scale"}, scale(own));
    }
    for (const DType other : {DType::kInt8, DType::kE4m3, DType::kE5m2}) {
      if (c.kv_dtype && other != type)
        found.beside({"encoded-as"_id, format_of(other).name}, [&](const Shape& at) {
          return read_as(
              type, other,
              round_to(other, static_cast<float>(std::clamp(found.right(at[0], at[1], at[2], at[3]),
                                                            -largest_finite(other), largest_finite(other)))));
        });
    }
    const Tensor<float>&twin = of_v_ ? p_.k : p_.v, &twin_scales = of_v_ ? p_.k_scale : p_.v_scale;
    found.beside({"tensor"_id, of_v_ ? "k_new" : "v_new"}, [&](const Shape& at) {
      const Index n = std::min(stored_.sequences()[at[0]].cached + at[2], c.kv_len - 1);
      return twin(at[0], at[1], n, at[3] % twin.columns()) /
             (twin_scales.empty() ? 1 : scale(twin_scales)(at));
    });
    return found;
  }

  // Nothing unless all that is wrong in the new keys' slots was left as it was.
  std::optional<Marks> unwritten() const {
    const Quantity all = values();
    Marks found{all.extent, Tensor<Mark>(all.extent.shape)};
    bool is_untouched = true;
    for_each_new_key([&](Index b, Index h, Index i, Index slot) {
      for (Index n = 0; n < wrong_.held.columns(); ++n) {
        const float held = row(wrong_.held, slot, h)[n], wanted = row(wrong_.wanted, slot, h)[n],
                    old = row(wrong_.before, slot, h)[n];
        is_untouched = is_untouched && (held == wanted || are_alike(held, old));
        found.marks(b, h, i, n) = held != wanted  ? Mark::kWrong
                                  : old != wanted ? Mark::kRight
                                                  : Mark::kUntold;
      }
    });
    return is_untouched && stray_rows().empty() ? std::optional(found) : std::nullopt;
  }

  // Where each new key lies now, as a key of some sequence. -1 if that is in no sequence's slots.
  Quantity places() const {
    Quantity found = offset_quantity(c, dims(Dim::kKeys, Dim::kNone), shape(c.kv_len, 1));
    for_each_new_key([&](Index b, Index h, Index i, Index slot) {
      const std::optional<Place> place = place_of(slot, h);
      if (!place) return;
      const auto [sequence, key] = owner_of(place->slot);
      found.readings.push_back(
          {{{b, h, stored_.sequences()[b].cached + i, 0}},
           sequence < 0 ? -1.0 : static_cast<double>(found.extent.offset_of({sequence, place->head, key, 0})),
           0});
    });
    return found;
  }

  // How many new keys are moved, if `all` of their places are those that `key_of` gives.
  std::optional<Index> keys_moved_by(Index (*key_of)(Index cached, Index i, Index page_size),
                                     const Quantity& all) const {
    Index moved = 0;
    for (const Reading& reading : all.readings) {
      const auto [b, h, key, zero] = reading.of.at;
      const Index cached = stored_.sequences()[b].cached, other = key_of(cached, key - cached, c.page_size);
      // A slot past a sequence's end is nobody's.
      if (reading.used !=
          (other < p_.kv_len(b) ? static_cast<double>(all.extent.offset_of({b, h, other, 0})) : -1))
        return std::nullopt;
      moved += other != key ? 1 : 0;
    }
    return moved;
  }

  // A new key that lies in another slot.
  Statement moved_key() const {
    Statement found;
    bool on_own_page = c.is_paged(), at_own_place = c.is_paged();
    for_each_new_key([&](Index b, Index h, Index i, Index slot) {
      const std::optional<Place> place = place_of(slot, h);
      if (!place || (place->slot == slot && place->head == h)) return;
      on_own_page = on_own_page && place->slot / c.page_size == slot / c.page_size;
      at_own_place = at_own_place && place->slot % c.page_size == slot % c.page_size && place->head == h;
      if (!found)
        found = {"key-lands"_id, stored_.sequences()[b].cached + i, b, slot_named(place->slot, place->head),
                 slot_named(slot, h)};
    });
    // Among their own slots, a wrong index of the source has the same effect.
    if (found && !on_own_page && !at_own_place && stray_rows().empty())
      return {"appended-mixed-up"_id, found};
    return found ? Statement(on_own_page    ? "appended-to-other-slot"_id
                             : at_own_place ? "appended-to-other-page"_id
                                            : "appended-to-other-place"_id,
                             found)
                 : found;
  }

  // Whether each wrong code is the next one toward zero.
  bool truncates() const {
    const Quantity all = values();
    return c.kv_dtype && std::ranges::all_of(all.readings, [&](const Reading& reading) {
             const double right = all.right.values()[all.extent.offset_of(reading.of.at)];
             return std::abs(reading.used) <= std::abs(right) &&
                    std::abs(right - reading.used) <= 2 * rounding_error(*c.kv_dtype, std::abs(right));
           });
  }

  // How many of the wrong codes should be negative, and how many positive.
  void count_signs(std::array<Index, 2>& counts) const {
    const Quantity all = values();
    for (const Reading& reading : all.readings) {
      const double right = all.right.values()[all.extent.offset_of(reading.of.at)];
      if (reading.used != right) ++counts[right > 0 ? 1 : 0];
    }
  }

  // Where each new key belongs in a pool, and whether it is missing there.
  void add_places(std::vector<std::array<Index, 4>>& places, std::vector<Measurement>& lost,
                  size_t piece) const {
    for_each_new_key([&](Index b, Index h, Index i, Index slot) {
      if (h > 0 || !c.is_paged()) return;
      places.push_back({stored_.pool().ids[slot / c.page_size], slot % c.page_size,
                        stored_.sequences()[b].cached + i, c.page_size});
      lost.push_back({piece,
                      std::ranges::equal(row(wrong_.held, slot, h), row(wrong_.wanted, slot, h)) ? 0.0 : 1.0,
                      0, 0});
    });
  }

  // The keys in the cache that are changed, although no new key belongs there.
  Statement spoilt_keys() const {
    bool past_end = false, cached = false, of_idle = true;
    for (const Place& place : stray_rows()) {
      const auto [b, n] = owner_of(place.slot);
      (b < 0 ? past_end : cached) = true;
      of_idle = of_idle && b >= 0 && stored_.sequences()[b].queries == 0;
    }
    if (past_end == cached) return {};
    return past_end ? "appends-past-end"_id : of_idle ? "idle-sequence-writes"_id : "appends-over-cached"_id;
  }

  const char* name() const { return of_v_ ? "appended-v" : "appended-k"; }

  const Case c;

 private:
  struct Place {
    Index slot, head;
  };

  static Dims dims(Dim tokens, Dim channels) { return {Dim::kBatch, Dim::kKvHeads, tokens, channels}; }
  Shape shape(Index tokens, Index channels) const { return {c.batch, c.kv_heads, tokens, channels}; }

  std::span<const float> row(const Tensor<float>& cache, Index slot, Index h) const {
    return {stored_.key_slots().row(cache, slot, h), static_cast<size_t>(cache.columns())};
  }

  template <class Visit>
  void for_each_new_key(const Visit& visit) const {
    for_each_row(shape(c.q_len, 1), [&](Index b, Index h, Index i) {
      const Sequence& sequence = stored_.sequences()[b];
      if (i < sequence.queries) visit(b, h, i, stored_.key_slots().of[b][sequence.cached + i]);
    });
  }

  std::pair<Index, Index> owner_of(Index slot) const {
    for (Index b = 0; b < c.batch; ++b) {
      const std::vector<Index>& own = stored_.key_slots().of[b];
      if (const auto found = std::ranges::find(own, slot); found != own.end())
        return {b, found - own.begin()};
    }
    return {-1, 0};
  }

  std::optional<Place> place_of(Index slot, Index h) const {
    const std::span wanted = row(wrong_.wanted, slot, h);
    if (std::ranges::equal(row(wrong_.held, slot, h), wanted)) return Place{slot, h};
    for (Index other = 0; other < stored_.key_slots().count() * c.kv_heads && wanted.size() >= 4; ++other) {
      const Place place{other / c.kv_heads, other % c.kv_heads};
      if (std::ranges::equal(row(wrong_.held, place.slot, place.head), wanted)) return place;
    }
    return std::nullopt;
  }

  std::vector<Place> stray_rows() const {
    std::vector<Place> rows;
    for (Index n = 0; n < stored_.key_slots().count() * c.kv_heads; ++n) {
      const auto in = [&](const Tensor<float>& cache) { return row(cache, n / c.kv_heads, n % c.kv_heads); };
      if (std::ranges::equal(in(wrong_.before), in(wrong_.wanted), are_alike) &&
          !std::ranges::equal(in(wrong_.held), in(wrong_.before), are_alike))
        rows.push_back({n / c.kv_heads, n % c.kv_heads});
    }
    return rows;
  }

  Statement slot_named(Index slot, Index h) const {
    const Index inner = stored_.key_slots().inner;
    return c.is_paged() ? Statement("slot-of-page"_id, slot % inner, stored_.pool().ids[slot / inner], h)
                        : Statement("row-of-batch"_id, slot % inner, slot / inner, h);
  }

  const AttentionProblem p_;
  const StoredAttention stored_;
  const WrongCache wrong_;
  const bool of_v_;
};

Statement unwritten_places(const std::deque<CacheReading>& readings) {
  using enum Unit;
  std::vector<std::array<Index, 4>> places;
  std::vector<Measurement> lost;
  for (size_t piece = 0; piece < readings.size(); ++piece) readings[piece].add_places(places, lost, piece);
  const Statements clauses =
      condition_for(columns_of(places, std::array{"page_id", "slot", "key", "page_size"},
                               {kPages, kTokens, kTokens, kTokens}),
                    lost);
  return clauses.empty() ? Statement() : Statement("keys-where"_id, clauses);
}

// The page and the slot of new key i each come from cached + i.
Statement place_on_pages(const std::deque<CacheReading>& readings, std::span<const Quantity> places) {
  if (!readings.front().c.is_paged()) return {};
  using KeyOf = Index (*)(Index cached, Index i, Index size);
  for (const auto& [page, slot, key_of] : std::initializer_list<std::tuple<const char*, const char*, KeyOf>>{
           {"cached / page_size", "(cached + i)",
            [](Index cached, Index i, Index size) { return cached / size * size + (cached + i) % size; }},
           {"cached / page_size + i / page_size", "(cached + i)",
            [](Index cached, Index i, Index size) {
              return (cached / size + i / size) * size + (cached + i) % size;
            }},
           {"i / page_size", "(cached + i)",
            [](Index cached, Index i, Index size) { return i / size * size + (cached + i) % size; }},
           {"(cached + i) / page_size", "i",
            [](Index cached, Index i, Index size) { return (cached + i) / size * size + i % size; }}}) {
    std::optional<Index> moved = 0;
    for (size_t n = 0; n < readings.size() && moved; ++n) {
      const std::optional<Index> count = readings[n].keys_moved_by(key_of, places[n]);
      moved = count ? std::optional(*moved + *count) : std::nullopt;
    }
    if (moved >= kSeveralRows) return {"appended-at"_id, page, slot};
  }
  return {};
}

Statement truncation(const std::deque<CacheReading>& readings) {
  std::array<Index, 2> signs{};
  for (const CacheReading& reading : readings) reading.count_signs(signs);
  return std::ranges::min(signs) > 0 || std::ranges::max(signs) < 2 * kSeveralRows
             ? "appended-truncated"_id
             : Statement("appended-truncated-if"_id, signs[0] > 0 ? "negative" : "positive");
}

}  // namespace

Diagnosis explain_appending(Runner& runner, const Case& failing) {
  Compiles compiles(runner, failing);
  bool is_growing = true;
  std::deque<CacheReading> readings;
  const auto add = [&](const Case& c) {
    if (!small_enough(c) || c.kv_pool != KvPool::kSeparate || c.v_in_k || !is_declared(runner, c) ||
        !compiles.allow(c))
      return false;
    const AttentionProblem problem = build_attention(c);
    for (const bool between_codes : {false, true}) {
      const StorageVariation variation{.new_keys_between_codes = between_codes};
      try {
        runner.attention(c, problem, false, variation);
      } catch (const WrongCache& wrong) {
        const bool was_v = !readings.empty() && readings.front().name() == std::string_view("appended-v");
        // K is checked first, and may be right in a small case by chance.
        if (was_v && wrong.name != "v" && is_growing) readings.clear();
        if (!readings.empty() && (wrong.name == "v") != was_v) return false;
        readings.emplace_back(c, problem, variation, wrong);
        return true;
      } catch (const CutShort&) {
        return false;
      }
    }
    return false;
  };
  if (!add(failing)) return {};
  for (const std::vector<Enlargement>& ways : enlargements()) {
    const Case from = readings.back().c;
    std::ranges::any_of(ways, [&](const Enlargement& grow) {
      Case c = from;
      grow(c);
      return canonical(c) != from && add(canonical(c));
    });
  }

  is_growing = false;
  const size_t largest = readings.size() - 1;
  struct Tried {
    Case subject;
    bool fails;
  };
  const Gatherer<Tried> gatherer{
      [&](const Case& c) {
        const bool fails = add(c);
        if (fails) readings.pop_back();
        return std::optional(Tried{c, fails});
      },
      [](const Tried& tried) { return tried.fails ? Outcome::kFail : Outcome::kPass; },
      [&](const Case& c) { return compiles.is_ready(c); },
      std::bind_front(nearest_declared, std::cref(runner)), kManyRounds};
  for (const Tried& tried : gatherer.scattered(std::vector{Tried{failing, true}}).failing) add(tried.subject);
  const char* const name = readings.front().name();
  std::vector<Marks> unwritten;
  std::vector<Quantity> values, places;
  for (const CacheReading& reading : readings) {
    if (std::optional<Marks> marks = reading.unwritten()) unwritten.push_back(std::move(*marks));
    values.push_back(reading.values());
    places.push_back(reading.places());
  }
  if (unwritten.size() == readings.size()) {
    Statement region = unwritten_places(readings);
    if (!region) region = region_of(unwritten);
    if (!region) region = region_by_comparisons(unwritten);
    return Statement("not-appended-in"_id, name, region ? region : "some-or-all"_id);
  }
  Statement found = place_on_pages(readings, places);
  if (!found) found = offset_rule("append-place", places);
  const Statement moved = readings[largest].moved_key();
  if (!found) found = difference_rule(name, values);
  if (found || moved) {
    Diagnosis both = found ? found : moved;
    if (found && moved) both.lines.push_back(moved);
    return both;
  }
  if (const Statement spoilt = readings[largest].spoilt_keys()) return spoilt;
  return std::ranges::all_of(readings, &CacheReading::truncates) ? truncation(readings)
                                                                 : difference(name, values);
}

}  // namespace attncheck
