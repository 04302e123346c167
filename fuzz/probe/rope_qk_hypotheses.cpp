// Other rotations that a kernel on Q and K might compute.
#include <fmt/format.h>

#include "fuzz/case/draws.hpp"
#include "fuzz/judge/compare.hpp"
#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/elementwise.hpp"
#include "fuzz/probe/quantities.hpp"
#include "reference/roundings.hpp"

namespace attncheck {
namespace {

class OtherRotations {
 public:
  using List = std::vector<Hypothesis<RopeQkEvidence>>;

  // With `where_wrong`, the elements that are right count for nothing.
  OtherRotations(const Case& c, size_t output, bool where_wrong = false)
      : output_(output), where_wrong_(where_wrong) {
    add_turns(c);
    if (c.positions != Positions::kNone) add_positions();
    if (c.positions != Positions::kNone && c.angles != Angles::kOwn && is_gradient(output))
      add_negated_positions();
    if (c.angles == Angles::kOwn) add_angles();
  }

  const List& list() const { return list_; }

  // Of the tables, as by position and pair; of the turns, as by token; and of the rotated tensor.
  OtherRotations& with_misindexings(const Case& largest) {
    const auto indexed = [](const char* name, const Misindexing& each) {
      return Statement("differs"_id, name, Statement("indexed-wrongly"_id, each.how));
    };
    const std::vector<std::pair<const char*, Sides>> tables =
        largest.angles == Angles::kOwn
            ? decltype(tables){{"angles", {true, true}}}
            : decltype(tables){{"tables", {true, true}}, {"cos", {true, false}}, {"sin", {false, true}}};
    for (const auto& [name, sides] : tables) {
      for (const Misindexing& each : misindexings(table_extent(largest)))
        add_for_piece(indexed(name, each), [=, of = sides, output = output_](const RopeQkEvidence& piece) {
          const std::optional<Turns> turns = turns_under(each, of, piece);
          return turns ? std::optional(expect_one(piece.problem, *turns, output)) : std::nullopt;
        });
    }
    for (const Misindexing& each :
         largest.angles != Angles::kOwn ? misindexings(joined_extent(largest)) : std::vector<Misindexing>()) {
      add_for_piece(indexed("joined-tables", each), [=, output = output_](const RopeQkEvidence& piece) {
        return expect_one(piece.problem, turns_from_joined(each, piece), output);
      });
    }
    const auto tokens = [](const Case& c) { return Extents(c, kForEachQuery, {c.batch, 1, c.q_len, 1}); };
    for (const Misindexing& each :
         largest.positions != Positions::kNone ? misindexings(tokens(largest)) : std::vector<Misindexing>()) {
      add_for_piece(indexed("positions", each), [=, output = output_](const RopeQkEvidence& piece) {
        RopeQkProblem other = piece.problem;
        const std::vector<Index> sources = sources_under(each, tokens(piece.subject));
        take_from(sources, other.positions.values());
        Turns turns = turns_of(other);
        for (Index n = 0; n < std::ssize(sources); ++n) {
          if (sources[n] < 0) mark_unknown(n, turns);
        }
        return expect_one(other, turns, output);
      });
    }
    const auto input = std::ranges::find(kRotated, output_, &Rotated::output)->input;
    const bool of_k = output_ == kKOutIndex || output_ == kDkIndex;
    const Dims dims = of_k ? Dims{Dim::kBatch, Dim::kKvHeads, Dim::kQueries, Dim::kChannels} : kLikeQ;
    for (const Misindexing& each : misindexings(
             {largest,
              dims,
              {largest.batch, of_k ? largest.kv_heads : largest.heads, largest.q_len, largest.head_dim}})) {
      add_for_piece(indexed("rotated-input", each),
                    [=, output = output_](const RopeQkEvidence& piece) -> std::optional<Expected> {
                      RopeQkProblem other = piece.problem;
                      const std::vector<Index> sources =
                          sources_under(each, {piece.subject, dims, (other.*input).shape()});
                      if (mostly_outside(sources)) return std::nullopt;
                      take_from(sources, (other.*input).values());
                      return expect_one(other, turns_of(other), output);
                    });
      if (largest.in_place && !is_gradient(output_)) {
        add_for_piece({"in-place-at"_id, of_k ? "k" : "q", each.how}, [=](const RopeQkEvidence& piece) {
          const Tensor<float>& x = piece.problem.*input;
          return turned_in_place(piece.problem, x, sources_under(each, {piece.subject, dims, x.shape()}));
        });
      }
    }
    return *this;
  }

 private:
  using Expectation = std::function<std::optional<Expected>(const RopeQkProblem&)>;
  using Sides = std::array<bool, 2>;  // cos and sin

  // Any rounding will do, so that an undeclared one hides nothing.
  void add_for_piece(Statement what,
                     const std::function<std::optional<Expected>(const RopeQkEvidence&)>& expectation) {
    list_.push_back({std::move(what), [expectation, output = output_,
                                       where_wrong = where_wrong_](const RopeQkEvidence& piece) {
                       std::optional<Expected> expected = expectation(piece);
                       if (!expected) return Outcome::kFail;
                       if (where_wrong) keep_right_elements(piece, output, *expected);
                       const bool is_telling = excuse_unknown_elements(piece, output, *expected);
                       const Outcome fit =
                           judge_output(piece.problem.dtype, output, std::move(*expected), piece.results);
                       return is_telling || fit == Outcome::kFail ? fit : Outcome::kInconclusive;
                     }});
  }

  void add(Statement what, const Expectation& expectation) {
    add_for_piece(std::move(what),
                  [expectation](const RopeQkEvidence& piece) { return expectation(piece.problem); });
  }

  static void keep_right_elements(const RopeQkEvidence& piece, size_t output, Expected& other) {
    const Expected own = expect_one(piece.problem, turns_of(piece.problem), output);
    const std::span got = each_output(piece.results)[output]->values();
    for (size_t n = 0; n < got.size(); ++n) {
      if (within_bound(got[n], own.exact.values()[n], own.bound.values()[n]))
        other.exact.values()[n] = got[n];
    }
  }

  // What a kernel finds outside its tables or positions is anyone's guess, and NaN stands for it.
  static void mark_unknown(Index token, Turns& turns) {
    std::fill_n(&turns.cos.values()[token * turns.cos.columns()], turns.cos.columns(), NAN);
  }

  // Returns whether the other elements still tell anything.
  static bool excuse_unknown_elements(const RopeQkEvidence& piece, size_t output, Expected& other) {
    const std::span exact = other.exact.values();
    if (std::ranges::none_of(exact, [](double value) { return std::isnan(value); })) return true;
    const Expected own = expect_one(piece.problem, turns_of(piece.problem), output);
    const std::span got = each_output(piece.results)[output]->values();
    // Many a mistake leaves an element as it was.
    const std::span given =
        (piece.problem.*std::ranges::find(kRotated, output, &Rotated::output)->input).values();
    Index foretold = 0;
    for (size_t n = 0; n < got.size(); ++n) {
      if (std::isnan(exact[n])) {
        std::tie(exact[n], other.bound.values()[n]) = std::pair(got[n], 0);
      } else if (got[n] != given[n] && !within_bound(got[n], own.exact.values()[n], own.bound.values()[n])) {
        ++foretold;
      }
    }
    return foretold >= kSeveralRows;
  }

  // A kernel that forms its own angles has such a table too, in effect.
  static Extents table_extent(const Case& c) {
    const bool by_position = c.positions != Positions::kNone;
    const Index batch = by_position || c.shared_tables || c.angles == Angles::kOwn ? 1 : c.batch;
    Extents extent(c, {Dim::kBatch, Dim::kNone, Dim::kQueries, Dim::kPairs},
                   {batch, 1, by_position ? c.max_position : c.q_len, c.rotary_channels() / 2});
    extent.axes[2] = "position";
    return extent;
  }

  // Servers keep each position's cos and sin side by side.
  static Extents joined_extent(const Case& c) {
    Extents extent = table_extent(c);
    extent.shape[3] *= 2;
    extent.axes[3] = "column";
    return extent;
  }

  static Turns turns_from_joined(const Misindexing& misindexing, const RopeQkEvidence& piece) {
    const RopeQkProblem& p = piece.problem;
    const Extents table = joined_extent(piece.subject);
    Turns turns = turns_of(p);
    for_each_row(turns.cos.shape(), [&](Index b, Index h, Index t) {
      for (Index column = 0; column < p.rotary_dim; ++column) {
        const Index at = misindexing.offset(table, {{b % table.shape[0], 0, p.position(b, t), column}});
        const Tensor<float>& from = at % p.rotary_dim < p.pairs() ? p.cos : p.sin;
        (column < p.pairs() ? turns.cos : turns.sin)(b, h, t, column % p.pairs()) =
            at >= 0 && at < element_count(table.shape)
                ? from.values()[at / p.rotary_dim * p.pairs() + at % p.pairs()]
                : NAN;
      }
    });
    return turns;
  }

  // Each element is read from that place and written back there, so some are turned twice and some never.
  static Expected turned_in_place(const RopeQkProblem& p, const Tensor<float>& x,
                                  std::span<const Index> places) {
    const Turns turns = turns_of(p);
    Expected found{Tensor<double>(x.shape()), Tensor<double>(x.shape())};
    const std::span values = found.exact.values(), bounds = found.bound.values();
    std::ranges::copy(x.values(), values.begin());
    for_each_row({x.batch(), x.rows(), x.heads(), 1}, [&](Index b, Index t, Index h) {
      for (Index pair = 0; pair < p.pairs(); ++pair) {
        const auto place = [&](Index side) {
          const Index own = offset_in(x.shape(), {b, h, t, p.channel(pair, side)});
          return places.empty() ? own : places[own];
        };
        const Index one = place(0), other = place(1);
        if (one < 0 || other < 0) continue;
        const double cos = turns.cos(b, 0, t, pair), sin = turns.sin(b, 0, t, pair), first = values[one],
                     second = values[other];
        const double error =
            3 * unit_roundoff(p.dtype) + turns.cos_error(b, 0, t, pair) + turns.sin_error(b, 0, t, pair);
        bounds[one] = bounds[other] =
            bounds[one] + bounds[other] + error * (std::abs(first) + std::abs(second));
        values[one] = first * cos - second * sin;
        values[other] = second * cos + first * sin;
      }
    });
    return found;
  }

  // Nothing if most entries come from past a row's end.
  static std::optional<Turns> turns_under(const Misindexing& misindexing, Sides sides,
                                          const RopeQkEvidence& piece) {
    const RopeQkProblem& p = piece.problem;
    const Extents table = table_extent(piece.subject);
    Turns turns = turns_of(p);
    Tensor<double> angles(turns.cos.shape());
    Index past_end = 0;
    for_each_row(angles.shape(), [&](Index b, Index h, Index t) {
      for (Index pair = 0; pair < p.pairs(); ++pair) {
        const Index at = misindexing.offset(table, {{b % table.shape[0], 0, p.position(b, t), pair}});
        const Index column = (at % p.pairs() + p.pairs()) % p.pairs(), row = (at - column) / p.pairs();
        if (p.theta)
          angles(b, h, t, pair) = static_cast<double>(row) * frequency(*p.theta, column, p.rotary_dim);
        const auto entry = [&](const Tensor<float>& values) {
          return at >= 0 && at < std::ssize(values.values()) ? values.values()[at] : NAN;
        };
        // What lies past a row's end depends on how the kernel holds its tables.
        if (!p.theta && row != p.position(b, t) + b % table.shape[0] * table.shape[2] &&
            misindexing.how.is("index-is"_id) &&
            misindexing.how.parameters.front() == Statement::Value("pair")) {
          turns.cos_error(b, h, t, pair) = turns.sin_error(b, h, t, pair) = 2;
          ++past_end;
        }
        if (sides[0]) turns.cos(b, h, t, pair) = entry(p.cos);
        if (sides[1]) turns.sin(b, h, t, pair) = entry(p.sin);
      }
    });
    if (p.pairs() > 1 && 2 * past_end > element_count(angles.shape())) return std::nullopt;
    return p.theta ? turns_by(angles, float32_angle_errors(*p.theta, p.rotary_dim)) : turns;
  }

  static Expected expect_one(const RopeQkProblem& p, const Turns& turns, size_t output) {
    PerOutput<Expected> all = expect_rope_qk(p, turns);
    return std::move(*each_output(all)[output]);
  }

  void turning(Statement what, const std::function<void(const RopeQkProblem&, Turns&)>& change) {
    add(std::move(what), [change, output = output_](const RopeQkProblem& p) {
      Turns turns = turns_of(p);
      change(p, turns);
      return expect_one(p, turns, output);
    });
  }

  // The token (b, t) turns as that position.
  void placing(Statement what, const std::function<Index(const RopeQkProblem&, Index b, Index t)>& position) {
    add(std::move(what), [position, output = output_](const RopeQkProblem& p) -> std::optional<Expected> {
      RopeQkProblem other = p;
      for_each_row({p.q.batch(), 1, p.q.rows(), 1},
                   [&](Index b, Index /*h*/, Index t) { other.positions(b, 0, 0, t) = position(p, b, t); });
      std::vector<Index> outside;
      const std::span positions = other.positions.values();
      for (Index n = 0; n < std::ssize(positions) && !p.theta; ++n) {
        if (positions[n] < 0 || positions[n] >= p.cos.rows()) outside.push_back(n);
        positions[n] = std::clamp<Index>(positions[n], 0, p.cos.rows() - 1);
      }
      Turns turns = turns_of(other);
      for (const Index n : outside) mark_unknown(n, turns);
      return expect_one(other, turns, output);
    });
  }

  void angled(Statement what,
              const std::function<double(const RopeQkProblem&, double position, Index pair)>& angle) {
    turning(std::move(what), [angle](const RopeQkProblem& p, Turns& turns) {
      Tensor<double> angles(turns.cos.shape());
      for_each_row(angles.shape(), [&](Index b, Index h, Index t) {
        for (Index pair = 0; pair < p.pairs(); ++pair)
          angles(b, h, t, pair) = angle(p, static_cast<double>(p.position(b, t)), pair);
      });
      turns = turns_by(angles, float32_angle_errors(*p.theta, p.rotary_dim));
    });
  }

  // Each repeat has roundings of its own.
  static void repeat_turns(DType type, Index count, Turns& turns) {
    const auto times = static_cast<double>(count);
    for (size_t n = 0; n < turns.cos.values().size(); ++n) {
      double &cos = turns.cos.values()[n], &sin = turns.sin.values()[n];
      const double length = std::pow(std::hypot(cos, sin), times), angle = times * std::atan2(sin, cos);
      cos = length * std::cos(angle);
      sin = length * std::sin(angle);
      turns.cos_error.values()[n] = turns.sin_error.values()[n] =
          times * length *
          (turns.cos_error.values()[n] + turns.sin_error.values()[n] + 3 * unit_roundoff(type));
    }
  }

  void add_turns(const Case& c) {
    const bool split = c.pairing == Pairing::kSplit;
    add(split ? with_remedy("pairs-interleaved"_id, "pairing=\"interleaved\"")
              : with_remedy("pairs-split"_id, "pairing=\"split\""),
        [split, output = output_](RopeQkProblem p) {
          p.pairing = split ? Pairing::kInterleaved : Pairing::kSplit;
          return expect_one(p, turns_of(p), output);
        });
    turning(is_gradient(output_) ? "gradient-turns-forward"_id : "sin-negated"_id,
            [](const RopeQkProblem&, Turns& turns) {
              for (double& sin : turns.sin.values()) sin = -sin;
            });
    turning("tables-swapped"_id, [](const RopeQkProblem&, Turns& turns) {
      std::swap(turns.cos, turns.sin);
      std::swap(turns.cos_error, turns.sin_error);
    });
    using Narrowing = Index (*)(Index rotary_dim);
    for (const auto& [name, narrow] : std::initializer_list<std::pair<const char*, Narrowing>>{
             {"half of it", [](Index all) { return all / 4 * 2; }},
             {"the power of two below it",
              [](Index all) { return static_cast<Index>(std::bit_floor(static_cast<uint64_t>(all))); }}}) {
      add({"other-rotary-dim"_id, name}, [fewer = narrow, output = output_](RopeQkProblem p) {
        p.rotary_dim = fewer(p.rotary_dim);
        if (p.rotary_dim == 0) {
          const Tensor<float>& x = p.*std::ranges::find(kRotated, output, &Rotated::output)->input;
          Expected copy{Tensor<double>(x.shape()), Tensor<double>(x.shape())};
          std::ranges::copy(x.values(), copy.exact.values().begin());
          return copy;
        }
        for (Tensor<float>* table : {&p.cos, &p.sin}) {
          if (!table->empty())
            *table = with_rows_from(*table, {table->batch(), 1, table->rows(), p.pairs()},
                                    [](auto... at) { return std::array{at...}; });
        }
        return expect_one(p, turns_of(p), output);
      });
    }
    turning("not-rotated"_id, [](const RopeQkProblem& p, Turns& turns) { repeat_turns(p.dtype, 0, turns); });
    turning("rotated-twice"_id,
            [](const RopeQkProblem& p, Turns& turns) { repeat_turns(p.dtype, 2, turns); });
    // Threads that are clamped to one token each turn it, and their number follows the sizes.
    if (where_wrong_) {
      add_for_piece(
          "rotated-repeatedly"_id,
          [output = output_](const RopeQkEvidence& piece) -> std::optional<Expected> {
            for (Index count = 2; count <= 8; ++count) {
              Turns turns = turns_of(piece.problem);
              repeat_turns(piece.problem.dtype, count, turns);
              Expected expected = expect_one(piece.problem, turns, output);
              keep_right_elements(piece, output, expected);
              if (judge_output(piece.problem.dtype, output, expected, piece.results) != Outcome::kFail)
                return expected;
            }
            return std::nullopt;
          });
    }
    // With one query head, this would be the right rotation under a wider bound.
    if ((output_ == kKOutIndex || output_ == kDkIndex) && c.heads > c.kv_heads) {
      turning("rotated-for-each-query-head"_id, [](const RopeQkProblem& p, Turns& turns) {
        repeat_turns(p.dtype, p.q.heads() / p.k.heads(), turns);
      });
    }
    turning(c.positions == Positions::kNone ? "tables-of-first-row"_id : "positions-of-first-row"_id,
            [](const RopeQkProblem&, Turns& turns) {
              for (Tensor<double>* table : {&turns.cos, &turns.sin, &turns.cos_error, &turns.sin_error})
                repeat_for_view(*table, View::kBroadcastBatch);
            });
    // b cos + (a cos - b sin) sin
    add("second-from-rotated-first"_id, [output = output_](const RopeQkProblem& p) {
      const Turns turns = turns_of(p);
      Expected expected = expect_one(p, turns, output);
      const Tensor<float>& x = p.*std::ranges::find(kRotated, output, &Rotated::output)->input;
      for_each_row(x.shape(), [&](Index b, Index h, Index t) {
        double *const exact = expected.exact.row(b, h, t), *const bound = expected.bound.row(b, h, t);
        for (Index pair = 0; pair < p.pairs(); ++pair) {
          const Index first = p.channel(pair, 0), second = p.channel(pair, 1);
          const double sin = turns.sin(b, 0, t, pair) * (is_gradient(output) ? -1 : 1);
          exact[second] += (exact[first] - x(b, h, t, first)) * sin;
          bound[second] = 2 * (bound[first] + bound[second]);
        }
      });
      return expected;
    });
  }

  void add_positions() {
    using Given = const RopeQkProblem&;
    placing("positions-ignored"_id, [](Given, Index, Index t) { return t; });
    placing("positions-consecutive"_id, [](Given p, Index b, Index t) { return p.position(b, 0) + t; });
    for (Index block = 4; block <= 128; block *= 2) {
      placing({"positions-consecutive-in-block"_id, block},
              [=](Given p, Index b, Index t) { return p.position(b, t - t % block) + t % block; });
      placing({"positions-consecutive-in-block"_id, block}, [=](Given p, Index b, Index t) {
        const Index n = b * p.q.rows() + t;
        return p.positions.values()[n - n % block] + n % block;
      });
      placing({"positions-consecutive-in-block"_id, block}, [=](Given p, Index b, Index t) {
        const Index step = std::min(t, (b * p.q.rows() + t) % block);
        return p.position(b, t - step) + step;
      });
    }
    placing("positions-plus-index"_id, [](Given p, Index b, Index t) { return p.position(b, t) + t; });
    placing("positions-from-first"_id,
            [](Given p, Index b, Index t) { return p.position(b, t) - p.position(b, 0); });
    placing("positions-16-bit"_id,
            [](Given p, Index b, Index t) { return static_cast<uint16_t>(p.position(b, t)); });
    placing("positions-signed-16-bit"_id,
            [](Given p, Index b, Index t) { return static_cast<int16_t>(p.position(b, t)); });
    placing("positions-as-int32"_id, [](Given p, Index b, Index t) {
      const Index n = b * p.q.rows() + t;
      return n % 2 == 0 ? p.positions.values()[n / 2] : 0;
    });
  }

  // The gradient's turn back may be written as one forward by -position, which a table does not have.
  void add_negated_positions() {
    add("negates-positions"_id, [output = output_](RopeQkProblem p) {
      for (auto& position : p.positions.values()) position = (p.cos.rows() - position) % p.cos.rows();
      Turns turns = turns_of(p);
      for (double& sin : turns.sin.values()) sin = -sin;
      return expect_one(p, turns, output);
    });
  }

  void add_angles() {
    using Given = const RopeQkProblem&;
    add({"ignored"_id, "rotary_dim"}, [output = output_](RopeQkProblem p) {
      p.rotary_dim = p.q.columns() / 2 * 2;
      return expect_one(p, turns_of(p), output);
    });
    add({"other-rotary-dim"_id, "twice as many"}, [output = output_](RopeQkProblem p) {
      p.rotary_dim = std::min(2 * p.rotary_dim, p.q.columns() / 2 * 2);
      return expect_one(p, turns_of(p), output);
    });
    angled("frequency-over-head-dim"_id, [](Given p, double position, Index pair) {
      return position * frequency(*p.theta, pair, p.q.columns());
    });
    angled("frequency-exponent-halved"_id, [](Given p, double position, Index pair) {
      return position * frequency(*p.theta, pair, 2 * p.rotary_dim);
    });
    angled("frequency-not-inverted"_id, [](Given p, double position, Index pair) {
      return position / frequency(*p.theta, pair, p.rotary_dim);
    });
    angled("theta-ignored"_id, [](Given p, double position, Index pair) {
      return position * frequency(10'000, pair, p.rotary_dim);
    });
    using std::numbers::pi;
    for (const auto& [name, unit] : {std::pair{"pi", pi},
                                     {"2 pi", 2 * pi},
                                     {"1 / pi", 1 / pi},
                                     {"1 / (2 pi)", 0.5 / pi},
                                     {"pi / 180", pi / 180}}) {
      angled({"differs"_id, "angle", Statement("multiplied-by"_id, Statement("value"_id, name))},
             [factor = unit](Given p, double position, Index pair) {
               return factor * position * frequency(*p.theta, pair, p.rotary_dim);
             });
    }
    angled("positions-from-one"_id, [](Given p, double position, Index pair) {
      return (position + 1) * frequency(*p.theta, pair, p.rotary_dim);
    });
    for (const auto& [type, name] : {std::pair{DType::kBf16, "BF16"}, {DType::kFp16, "FP16"}}) {
      const auto narrowed = [to = type](double value) { return round_to(to, static_cast<float>(value)); };
      angled({"position-rounded"_id, name}, [=](Given p, double position, Index pair) {
        return narrowed(position) * frequency(*p.theta, pair, p.rotary_dim);
      });
      angled({"differs"_id, "theta", Statement("is-rounded-to"_id, name)},
             [=](Given p, double position, Index pair) {
               return position * (std::isinf(narrowed(*p.theta))
                                      ? pair == 0
                                      : frequency(narrowed(*p.theta), pair, p.rotary_dim));
             });
      angled({"frequency-rounded"_id, name}, [=](Given p, double position, Index pair) {
        return position * narrowed(frequency(*p.theta, pair, p.rotary_dim));
      });
    }
  }

  size_t output_;
  bool where_wrong_;
  List list_;
};

}  // namespace

std::vector<Hypothesis<RopeQkEvidence>> named_rotations(const Case& c, size_t output) {
  return OtherRotations(c, output).list();
}

std::vector<Hypothesis<RopeQkEvidence>> misindexed_rotations(const Case& c, const Case& largest,
                                                             size_t output, bool where_wrong) {
  return OtherRotations(c, output, where_wrong).with_misindexings(largest).list();
}

}  // namespace attncheck
