// The position that each token of each head was turned as, going by its results.
#include "fuzz/probe/elementwise.hpp"
#include "fuzz/probe/quantities.hpp"

namespace attncheck {
namespace {

class PositionReader {
 public:
  PositionReader(const RopeQkEvidence& piece, size_t output)
      : c_(piece.subject),
        p_(piece.problem),
        x_(p_.*std::ranges::find(kRotated, output, &Rotated::output)->input),
        got_(*each_output(piece.results)[output]),
        output_(output) {
    for (Index pair = 0; pair < p_.pairs() && p_.theta; ++pair)
      frequencies_.push_back(frequency(*p_.theta, pair, p_.rotary_dim));
    if (p_.theta) errors_ = float32_angle_errors(*p_.theta, p_.rotary_dim);
  }

  // Nothing if some row is turned as no position.
  std::optional<Quantity> positions() const {
    constexpr Index kMostTrials = 2'000'000;
    const Index end =
        p_.theta ? std::max({c_.max_position, c_.batch * c_.q_len, c_.heads}) + 16 : p_.cos.rows();
    const Shape shape{x_.batch(), x_.heads(), x_.rows(), 1};
    Dims dims = kOutputs[output_].dims;
    dims[3] = Dim::kNone;
    Quantity found(c_, dims, tabulated(shape, [&](const Shape& at) { return p_.position(at[0], at[2]); }));
    const Draw draw(0, Stream::kRows);
    for (Index n = 0; n < element_count(shape); ++n) {
      if (!draw[n].one_in(1 + element_count(shape) * end / kMostTrials)) continue;
      const Shape at = place_in(shape, n);
      Index used = p_.position(at[0], at[2]), fits = is_turned_as(at, used) ? 1 : 0;
      for (Index other = fits > 0 ? end : 0; other < end; ++other) {
        if (is_turned_as(at, other)) std::tie(used, fits) = std::pair(other, fits + 1);
      }
      if (fits == 0) return std::nullopt;
      if (fits == 1) found.readings.push_back({{at}, static_cast<double>(used), 0x1p-10});
    }
    add_beside(found);
    return found;
  }

 private:
  // The slowest pair refutes the most positions at once.
  bool is_turned_as(const Shape& at, Index position) const {
    const float *const x = x_.row(at[0], at[1], at[2]), *const got = got_.row(at[0], at[1], at[2]);
    for (Index pair = p_.pairs() - 1; pair >= 0; --pair) {
      const double angle = p_.theta ? static_cast<double>(position) * frequencies_[pair] : 0;
      const double cos = p_.theta ? std::cos(angle) : p_.cos(at[0], 0, position, pair),
                   sin = (p_.theta ? std::sin(angle) : p_.sin(at[0], 0, position, pair)) *
                         (is_gradient(output_) ? -1 : 1);
      const Index first = p_.channel(pair, 0), second = p_.channel(pair, 1);
      const double room = (std::abs(x[first]) + std::abs(x[second])) *
                          (4 * unit_roundoff(p_.dtype) + 0x1p-16 + (p_.theta ? angle * errors_[pair] : 0));
      if (!(std::hypot(got[first] - x[first] * cos + x[second] * sin,
                       got[second] - x[second] * cos - x[first] * sin) <= room))
        return false;
    }
    return true;
  }

  void add_beside(Quantity& found) const {
    const Index last = c_.q_len - 1;
    Index highest = 0;
    for (Index b = 0; b < c_.batch; ++b) highest = std::max(highest, p_.position(b, last));
    found.beside({"tensor"_id, "positions[b, 0]"}, [&](const Shape& at) { return p_.position(at[0], 0); });
    found.beside({"tensor"_id, "positions[b, -1]"},
                 [&](const Shape& at) { return p_.position(at[0], last); });
    found.beside({"tensor"_id, "max(positions[:, -1])"}, [&](const Shape&) { return highest; });
    found.beside({"tensor"_id, "positions[0, token]"},
                 [&](const Shape& at) { return p_.position(0, at[2]); });
    found.beside({"tensor"_id, "(batch * tokens + token)"},
                 [&](const Shape& at) { return at[0] * c_.q_len + at[2]; });
  }

  const Case& c_;
  const RopeQkProblem& p_;
  const Tensor<float>&x_, &got_;
  size_t output_;
  std::vector<double> frequencies_, errors_;
};

}  // namespace

Statement position_rule(std::span<const RopeQkEvidence> failing, size_t output) {
  std::vector<Quantity> all;
  for (const RopeQkEvidence& piece : failing) {
    // Fewer pairs leave several positions.
    if (piece.problem.pairs() < 3 || each_output(piece.results)[output]->empty()) continue;
    std::optional<Quantity> positions = PositionReader(piece, output).positions();
    if (!positions) return {};
    all.push_back(std::move(*positions));
  }
  return difference_rule("token-position", all);
}

}  // namespace attncheck
