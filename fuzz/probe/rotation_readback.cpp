// A rotation is linear, so inputs of zeros and ones show what each channel is combined with, and by which
// factors.
#include "fuzz/judge/compare.hpp"
#include "fuzz/probe/elementwise.hpp"
#include "fuzz/probe/quantities.hpp"

namespace attncheck {
namespace {

// Of the worst element of one output.
class RotationReader {
 public:
  RotationReader(Runner& runner, const RopeQkEvidence& piece, size_t output)
      : runner_(runner),
        c_(piece.subject),
        p_(piece.problem),
        probe_(piece.problem),
        output_(output),
        input_(std::ranges::find(kRotated, output, &Rotated::output)->input) {
    const PerOutput<Expected> expected = expect(p_, piece.results);
    worst_ = compare(*each_output(piece.results)[output], *each_output(expected)[output], p_.dtype);
    channel_ = worst_.at[3];
    const bool split = p_.pairing == Pairing::kSplit;
    pair_ = split ? channel_ % p_.pairs() : channel_ / 2;
    side_ = split ? channel_ / p_.pairs() : channel_ % 2;
  }

  Statement rotation() {
    if (worst_.wrong == 0 || !std::isfinite(worst_.got)) return {};
    const double own = answer(is_own()), other = answer(std::not_fn(is_own()));
    const Index partner = read_partner();
    if (!accounts_for_result(own, partner, other)) return {};
    if (channel_ >= p_.rotary_dim)
      return other != 0 ? Statement(own == 0 && other == 1 ? "tail-miscopied"_id : "tail-rotated"_id,
                                    channel_, partner, p_.rotary_dim)
             : own == 0 ? Statement("tail-zeroed"_id)
                        : Statement();
    if (other != 0 && partner != p_.channel(pair_, 1 - side_))
      return {"wrong-partner"_id, p_.rotary_dim, channel_, partner, p_.channel(pair_, 1 - side_)};
    return p_.theta ? own_position() : table_entry();
  }

  // At position 1 each angle is its frequency. None unless each pair is turned.
  std::vector<double> frequencies() {
    const Index first = c_.q_len > 1 ? 0 : 1;
    if (first > 0 && !has_free_positions(c_)) return {};
    count_positions_from(first, std::max<Index>(2, c_.max_position), probe_);
    worst_.at[2] = 1 - first;
    std::vector<double> found;
    for (const auto& [cos, sin] : read_turns()) {
      found.push_back(std::atan2(sin, cos));
      if (std::abs(std::hypot(cos, sin) - 1) > kTurnError || !(found.back() > 0)) return {};
    }
    return found;
  }

  // What each rotated channel takes of itself, and of its partner. Nothing unless that accounts for the
  // results.
  std::optional<std::array<Quantity, 2>> factors(const Tensor<float>& got) {
    const Turns turns = turns_of(p_);
    const bool split = p_.pairing == Pairing::kSplit;
    const auto side_of = [&](Index channel) { return split ? channel / p_.pairs() : channel % 2; };
    const auto pair_of = [&](Index channel) { return split ? channel % p_.pairs() : channel / 2; };
    const auto entry = [&](const Tensor<double>& table) {
      return [&](const Shape& at) { return table(at[0], 0, at[2], pair_of(at[3])); };
    };
    const Shape shape{got.batch(), got.heads(), got.rows(), p_.rotary_dim};
    std::array found{Quantity(c_, kOutputs[output_].dims, tabulated(shape, entry(turns.cos))),
                     Quantity(c_, kOutputs[output_].dims, tabulated(shape, entry(turns.sin)))};
    found[0].beside({"tensor"_id, "sin"}, entry(turns.sin));
    found[1].beside({"tensor"_id, "cos"}, entry(turns.cos));
    std::array<Tensor<float>, 2> answers;
    for (const Index side : {0, 1})
      answers[side] = result_for([&](Index channel) { return side_of(channel) == side; });
    for (Index n = 0; n < element_count(shape); ++n) {
      const Shape at = place_in(shape, n);
      const Index side = side_of(at[3]), offset = offset_in(got.shape(), at);
      const double own = answers[side].values()[offset], other = answers[1 - side].values()[offset];
      const float* const x = (p_.*input_).row(at[0], at[1], at[2]);
      const double first = own * x[at[3]], second = other * x[p_.channel(pair_of(at[3]), 1 - side)];
      if (!(std::abs(got.values()[offset] - first - second) <=
            kTurnError * (std::abs(first) + std::abs(second)) + underflow_error(p_.dtype)))
        return std::nullopt;
      const double room = 3 * unit_roundoff(p_.dtype) * std::hypot(own, other) + 0x1p-20 +
                          entry(turns.cos_error)(at) + entry(turns.sin_error)(at);
      found[0].readings.push_back({{at}, own, room});
      found[1].readings.push_back({{at}, other * direction() * (side == 0 ? -1 : 1), room});
    }
    return found;
  }

  // Of the first head. Each is taken to be within half a turn of the right one. Nothing unless all are turns.
  std::optional<Quantity> angles() {
    const bool split = p_.pairing == Pairing::kSplit;
    const Tensor<float> turned =
        result_for([&](Index channel) { return split ? channel < p_.pairs() : channel % 2 == 0; });
    const auto position = [&](const Shape& at) { return static_cast<double>(p_.position(at[0], at[2])); };
    const auto radians = [&](const Shape& at) { return frequency(*p_.theta, at[3], p_.rotary_dim); };
    Quantity found(c_, {Dim::kBatch, Dim::kNone, Dim::kQueries, Dim::kPairs},
                   tabulated({c_.batch, 1, c_.q_len, p_.pairs()},
                             [&](const Shape& at) { return position(at) * radians(at); }));
    found.beside({"tensor"_id, "position"}, position);
    found.beside({"tensor"_id, "frequency"}, radians);
    const std::vector<double> errors = float32_angle_errors(*p_.theta, p_.rotary_dim);
    for (Index n = 0; n < std::ssize(found.right.values()); ++n) {
      const Shape at = place_in(found.extent.shape, n);
      const double right = found.right.values()[n], cos = turned(at[0], 0, at[2], p_.channel(at[3], 0)),
                   sin = direction() * turned(at[0], 0, at[2], p_.channel(at[3], 1));
      if (!(std::abs(std::hypot(cos, sin) - 1) <= kTurnError)) return std::nullopt;
      const double more = std::remainder(std::atan2(sin, cos) - right, 2 * std::numbers::pi);
      if (std::abs(more) < 2)
        found.readings.push_back(
            {{at},
             right + more,
             2 * unit_roundoff(p_.dtype) * std::abs(cos * sin) + 0x1p-14 + right * errors[at[3]]});
    }
    return found;
  }

  Statement frequency_of_a_pair() {
    const std::vector<double> read = frequencies();
    Statement found;
    double largest = 4 * unit_roundoff(p_.dtype) + 0x1p-12;
    for (Index pair = 0; pair < std::ssize(read); ++pair) {
      const double wanted = frequency(*p_.theta, pair, p_.rotary_dim), used = read[pair];
      const double error = (std::abs(used - wanted) - underflow_error(p_.dtype)) / wanted;
      if (!(error > largest)) continue;
      largest = error;
      found = {"wrong-frequency"_id, p_.pairs(), pair, used, wanted};
    }
    return found;
  }

 private:
  using Ones = std::function<bool(Index channel)>;
  struct CosSin {
    double cos, sin;
  };

  static constexpr double kTurnError = 0x1p-6;  // a few roundings to BF16

  Ones is_own() const {
    return [this](Index channel) { return channel == channel_; };
  }

  // When the input has ones in those channels.
  Tensor<float> result_for(const Ones& ones) {
    Tensor<float>& x = probe_.*input_;
    for (size_t n = 0; n < x.values().size(); ++n)
      x.values()[n] = ones(static_cast<Index>(n) % x.columns()) ? 1 : 0;
    Results results = runner_.call(c_, probe_).results;
    return std::move(*each_output(results)[output_]);
  }

  std::vector<float> row_for(const Ones& ones) {
    const Tensor<float> result = result_for(ones);
    const float* const row = result.row(worst_.at[0], worst_.at[1], worst_.at[2]);
    return {row, row + result.columns()};
  }

  double answer(const Ones& ones) { return row_for(ones)[channel_]; }

  // One call for each bit of its index.
  Index read_partner() {
    Index partner = 0;
    for (Index bit = 1; bit < c_.head_dim; bit *= 2)
      partner |=
          answer([&](Index channel) { return channel != channel_ && (channel & bit) != 0; }) != 0 ? bit : 0;
    return partner;
  }

  bool accounts_for_result(double own, Index partner, double other) const {
    if (partner >= c_.head_dim) return false;
    const float* const x = (p_.*input_).row(worst_.at[0], worst_.at[1], worst_.at[2]);
    const double first = own * x[channel_], second = other * x[partner];
    return std::abs(worst_.got - first - second) <=
           kTurnError * (std::abs(first) + std::abs(second)) + underflow_error(p_.dtype);
  }

  double direction() const { return is_gradient(output_) ? -1 : 1; }

  // With tables that hold the digits of their own offsets. Negative if the answer is no offset.
  Index offset_read(const Ones& ones, double sign) {
    constexpr Index kBase = 128;  // every type holds 1 to 128
    const Index size = element_count(p_.cos.shape());
    Index offset = 0;
    for (Index place = 1; place == 1 || place < size; place *= kBase) {
      for (Index n = 0; n < size; ++n)
        probe_.cos.values()[n] = probe_.sin.values()[n] = static_cast<float>(1 + n / place % kBase);
      const double digit = sign * answer(ones) - 1;
      if (!(digit >= 0 && digit < kBase) || digit != std::floor(digit)) return -1;
      offset += place * static_cast<Index>(digit);
    }
    return offset < size ? offset : -1;
  }

  Statement table_entry() {
    if (is_broadcast(c_.cos_view) || is_broadcast(c_.sin_view)) return {};
    const Index b = p_.cos.batch() == 1 ? 0 : worst_.at[0];
    const Index position = p_.position(worst_.at[0], worst_.at[2]);
    const Index wanted = (b * p_.cos.rows() + position) * p_.pairs() + pair_;
    const double sign = direction() * (side_ == 0 ? -1 : 1);
    const Index cos = offset_read(is_own(), 1), sin = offset_read(std::not_fn(is_own()), sign);
    if (cos == wanted && sin < 0 && offset_read(std::not_fn(is_own()), -sign) == wanted)
      return {"partner-sign"_id, p_.rotary_dim, channel_};
    if (sin < 0 && answer(std::not_fn(is_own())) == 0 && answer(is_own()) == 1)
      return {"channel-not-rotated"_id, p_.rotary_dim, channel_};
    if (cos < 0 || sin < 0 || (cos == wanted && sin == wanted)) return {};
    const Index read = cos != wanted ? cos : sin;
    const Index read_b = read / p_.pairs() / p_.cos.rows(), read_position = read / p_.pairs() % p_.cos.rows();
    if (cos == sin && read % p_.pairs() == pair_ && read_b == b)
      return {"wrong-position"_id, position, read_position};
    if (cos == sin && read / p_.pairs() == wanted / p_.pairs())
      return {"wrong-pair"_id, p_.pairs(), pair_, read % p_.pairs()};
    const auto entry = [&](Index batch, Index row, Index pair) {
      return p_.cos.batch() > 1 ? Statement("entry-of-batch-row"_id, batch, row, pair)
                                : Statement("entry"_id, row, pair);
    };
    return {"wrong-table-entry"_id,
            cos == sin      ? "cos and sin"
            : cos != wanted ? "cos"
                            : "sin",
            p_.pairs(), entry(b, position, pair_), entry(read_b, read_position, read % p_.pairs())};
  }

  // (1, 0) turns into (cos, sin).
  std::vector<CosSin> read_turns() {
    const bool split = p_.pairing == Pairing::kSplit;
    const std::vector<float> row =
        row_for([&](Index channel) { return split ? channel < p_.pairs() : channel % 2 == 0; });
    std::vector<CosSin> turns(static_cast<size_t>(p_.pairs()));
    for (Index pair = 0; pair < p_.pairs(); ++pair)
      turns[pair] = {row[p_.channel(pair, 0)], direction() * row[p_.channel(pair, 1)]};
    return turns;
  }

  // The one position whose angles every pair of the token has. Few pairs leave several.
  Statement own_position() {
    const std::vector<CosSin> turns = read_turns();
    const std::vector<double> errors = float32_angle_errors(*p_.theta, p_.rotary_dim);
    std::vector<double> frequencies(turns.size());
    for (Index pair = 0; pair < p_.pairs(); ++pair)
      frequencies[pair] = frequency(*p_.theta, pair, p_.rotary_dim);
    const auto fits = [&](Index position) {
      for (Index pair = p_.pairs() - 1; pair >= 0; --pair) {
        const double angle = static_cast<double>(position) * frequencies[pair];
        const double slack = 2 * unit_roundoff(p_.dtype) + 0x1p-16 + std::abs(angle) * errors[pair];
        if (!(std::abs(std::sin(angle) - turns[pair].sin) <= slack &&
              std::abs(std::cos(angle) - turns[pair].cos) <= slack))
          return false;
      }
      return true;
    };
    const Index position = p_.position(worst_.at[0], worst_.at[2]);
    const Index reach = std::max(c_.max_position, c_.batch * c_.q_len) + 16;
    std::vector<Index> fitting;
    for (Index other = -reach; other <= reach && fitting.size() < 2; ++other) {
      if (fits(other)) fitting.push_back(other);
    }
    if (p_.pairs() < 3 || fitting.size() != 1 || fitting[0] == position) return {};
    return {"wrong-position"_id, position, fitting[0]};
  }

  Runner& runner_;
  const Case& c_;
  const RopeQkProblem& p_;
  RopeQkProblem probe_;
  size_t output_;
  Tensor<float> RopeQkProblem::*input_;
  Comparison worst_;
  Index channel_ = 0, pair_ = 0, side_ = 0;
};

}  // namespace

void count_positions_from(Index first, Index limit, RopeQkProblem& problem) {
  const std::span positions = problem.positions.values();
  for (Index n = 0; n < std::ssize(positions); ++n) positions[n] = (first + n % problem.q.rows()) % limit;
}

Statement read_rotation_back(Runner& runner, std::span<const RopeQkEvidence> failing, size_t output) {
  // The shrunk case has the plainest numbers, but a position shows only in the angles of several pairs.
  Statement found = RotationReader(runner, failing.front(), output).rotation();
  if (failing.size() == 1 || (found && !found.is("partner-sign"_id))) return found;
  // At position 0, many a mistake has only that effect.
  return RotationReader(runner, failing.back(), output).rotation();
}

Statement read_factors_back(Runner& runner, std::span<const RopeQkEvidence> failing, size_t output,
                            bool with_example) {
  std::array<std::vector<Quantity>, 2> all;
  for (const RopeQkEvidence& piece : failing) {
    const Tensor<float>& got = *each_output(piece.results)[output];
    auto factors = got.empty() ? std::nullopt : RotationReader(runner, piece, output).factors(got);
    if (!factors) return {};
    for (const size_t n : {0, 1}) all[n].push_back(std::move((*factors)[n]));
  }
  const auto describe = with_example ? difference : difference_rule;
  Statements lines{describe("cos", all[0]), describe("sin", all[1])};
  std::erase(lines, Statement());
  return lines.empty() ? Statement() : Statement("together"_id, lines);
}

Statement read_angles_back(Runner& runner, std::span<const RopeQkEvidence> failing, size_t output) {
  std::vector<Quantity> all;
  for (const RopeQkEvidence& piece : failing) {
    std::optional<Quantity> angles = RotationReader(runner, piece, output).angles();
    if (!angles) return {};
    all.push_back(std::move(*angles));
  }
  return difference_rule("angle", all);
}

// The logarithm of pair c's frequency should be -2c ln(theta) / R. A line is fitted to those that are read.
Statement read_frequency_rule_back(Runner& runner, std::span<const RopeQkEvidence> failing, size_t output) {
  std::vector<Quantity> frequencies, divisors, bases;
  bool has_line = true;
  for (const RopeQkEvidence& piece : failing) {
    const RopeQkProblem& p = piece.problem;
    const std::vector<double> read = RotationReader(runner, piece, output).frequencies();
    if (read.size() < 2) continue;
    const double theta = p.theta.value(), noise = 3 * unit_roundoff(p.dtype) + 0x1p-14;
    const Dims dims{Dim::kNone, Dim::kNone, Dim::kNone, Dim::kPairs};
    Quantity& each =
        frequencies.emplace_back(piece.subject, dims, tabulated({1, 1, 1, p.pairs()}, [&](const Shape& at) {
                                   return std::log(frequency(theta, at[3], p.rotary_dim));
                                 }));
    each.beside("step-of-a-pair"_id,
                [&](const Shape&) { return 2 * std::log(theta) / static_cast<double>(p.rotary_dim); });
    each.beside("half-step-of-a-pair"_id,
                [&](const Shape&) { return std::log(theta) / static_cast<double>(p.rotary_dim); });
    LeastSquares line;
    for (Index pair = 0; pair < p.pairs() && read[pair] > underflow_error(p.dtype) / noise; ++pair) {
      each.readings.push_back({{{0, 0, 0, pair}}, std::log(read[pair]), 2 * noise});
      line.add(std::log(read[pair]), static_cast<double>(pair), 1);
    }
    has_line = has_line && std::ranges::all_of(each.readings, [&](const Reading& x) {
                 return std::abs(x.used - line.multiple() * static_cast<double>(x.of.at[3])) <= x.room;
               });
    if (each.readings.size() < 2) continue;
    const double ratio = each.right(0, 0, 0, 1) / line.multiple(),
                 room = 2 * noise / std::abs(each.readings.back().used);
    const auto one_number = [&](double right, double used) {
      Quantity found(piece.subject, {}, Tensor<double>({1, 1, 1, 1}, right));
      found.readings.push_back({{}, used, room * std::abs(used)});
      return found;
    };
    const auto channels = static_cast<double>(p.rotary_dim);
    divisors.push_back(one_number(channels, channels * ratio));
    divisors.back().beside({"tensor"_id, "head_dim"},
                           [&](const Shape&) { return static_cast<double>(p.q.columns()); });
    bases.push_back(one_number(std::log(theta), std::log(theta) / ratio));
  }
  if (!has_line || divisors.empty()) return difference_rule("log-frequency", frequencies);
  const Reading &divisor = divisors.back().readings.front(), &base = bases.back().readings.front();
  if (std::abs(divisor.used - divisors.back().right.values()[0]) <= divisor.room) return {};
  const Statement rule = difference_rule("exponent-divisor", divisors);
  return rule ? rule
              : Statement("frequency-line"_id, divisors.back().right.values()[0], divisor.used,
                          std::exp(bases.back().right.values()[0]), std::exp(base.used));
}

Statement read_frequency_back(Runner& runner, const RopeQkEvidence& failure, size_t output) {
  return RotationReader(runner, failure, output).frequency_of_a_pair();
}

}  // namespace attncheck
