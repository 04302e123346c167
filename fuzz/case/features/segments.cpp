// A query sees only the keys that have its id.
#include "fuzz/case/draws.hpp"
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/common.hpp"

namespace attncheck {
namespace {

constexpr Stream kQueryIdStream{7}, kKeyIdStream{8};
constexpr uint64_t kEitherForm = ATTNCHECK_SEGMENTS | ATTNCHECK_CROSS_SEGMENTS;

// Ids that a kernel confuses if it narrows them, converts them to float, subtracts them or reserves one.
constexpr std::array<int32_t, 10> kAwkwardIds{0,     -1,       1,        256,       65536,
                                              65537, 16777216, 16777217, INT32_MAX, INT32_MIN};

Tensor<int32_t> draw_segments(const Case& c, Index length, Stream stream) {
  const Draw draw(c.seed, stream);
  Tensor<int32_t> ids({c.batch, 1, 1, length});
  for (Index b = 0; b < c.batch; ++b) {
    Index run = 0;
    for (Index t = 0; t < length; ++t) {
      const bool starts =
          c.segments == Segments::kScattered ||
          (c.segments == Segments::kEven ? t % c.segment_len == 0 : draw[b][0][t].one_in(c.segment_len));
      if (t > 0 && starts) ++run;
      const bool awkward = c.segments == Segments::kShuffled || c.segments == Segments::kScattered;
      ids(b, 0, 0, t) =
          awkward ? kAwkwardIds[draw[b][1][run].below(std::ssize(kAwkwardIds))] : static_cast<int32_t>(run);
    }
  }
  return ids;
}

bool has_segments(const Case& c) { return c.segments != Segments::kNone; }

Operand ids_of(const char* name, Dim tokens, size_t place, Tensor<int32_t> AttentionProblem::*member) {
  return OperandBuilder(name, {Dim::kBatch, Dim::kNone, Dim::kNone, tokens}, place, member, DType::kInt32)
      .when(has_segments);
}

Mistake with_ids(Statement what, int32_t (*change)(int32_t)) {
  return {std::move(what), [=](AttentionProblem& p) {
            for (Tensor<int32_t>* ids : {&p.q_segments, &p.kv_segments})
              std::ranges::transform(ids->values(), ids->values().begin(), change);
          }};
}

void read_with_query_stride(AttentionProblem& p) {
  constexpr int32_t kIdOfNoQuery = -2;
  const Tensor<int32_t> ids = p.kv_segments;
  for (Index b = 0; b < ids.batch(); ++b) {
    for (Index n = 0; n < ids.columns(); ++n) {
      const auto at = static_cast<size_t>(b * p.q.rows() + n);
      p.kv_segments(b, 0, 0, n) = at < ids.values().size() ? ids.values()[at] : kIdOfNoQuery;
    }
  }
}

void copy_ids(const Tensor<int32_t>& from, Tensor<int32_t>& to) {
  for (Index b = 0; b < to.batch(); ++b)
    std::copy_n(from.row(b, 0, 0), std::min(from.columns(), to.columns()), to.row(b, 0, 0));
}

class SegmentsFeature : public Feature {
 public:
  SegmentsFeature()
      : Feature({"segments",
                 Kind::kVisibility,
                 kEitherForm,
                 {{"segments", ATTNCHECK_SEGMENTS, {"segments"}, {"segment_ids"}, "", "q_segments"},
                  {"q_segments", kEitherForm, {"segments"}, {}, "kv_segments"},
                  {"kv_segments", kEitherForm, {"segments"}, {}, "q_segments"}},
                 {FieldBuilder("segments", &Case::segments,
                               {"none", "even", "packed", "shuffled", "scattered", "cross"})
                      .attention(),
                  FieldBuilder("segment_len", &Case::segment_len).from(1).attention([](const Case& c) {
                    return has_segments(c) && c.segments != Segments::kScattered;
                  })},
                 {ids_of("q_segments", Dim::kQueries, offsetof(attncheck_attention, q_segments),
                         &AttentionProblem::q_segments),
                  ids_of("kv_segments", Dim::kKeys, offsetof(attncheck_attention, kv_segments),
                         &AttentionProblem::kv_segments)},
                 {}}) {}

  bool is_used(const Case& c) const override { return has_segments(c); }

  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    const bool separate_ids = c.segments == Segments::kCross || c.q_len != c.kv_len;
    return d.has(separate_ids ? uint64_t{ATTNCHECK_CROSS_SEGMENTS} : kEitherForm) ? nullptr : "segments";
  }

  void draw(Dice& dice, const OpDeclaration& d, Index chance, Case& c) const override {
    if (!dice.percent(chance)) return;
    c.segments = dice.enum_between(Segments::kEven,
                                   d.has(ATTNCHECK_CROSS_SEGMENTS) ? Segments::kCross : Segments::kScattered);
    c.segment_len =
        dice.percent(30) ? dice.one_of<Index>({16, 32, 64, 128}) : dice.log_between(1, c.kv_len + 1);
  }

  void build(const Case& c, AttentionProblem& p) const override {
    p.q_segments = draw_segments(c, c.q_len, kQueryIdStream);
    p.kv_segments =
        draw_segments(c, c.kv_len, c.segments == Segments::kCross ? kKeyIdStream : kQueryIdStream);
  }

  void vary(Priming priming, Case& c) const override {
    toggle_side_tensor(priming, c.segments, Segments::kPacked);
  }

  Mistakes mistakes(const Case& c) const override {
    return {with_ids({"segment-ids-cut"_id, 16}, [](int32_t id) { return id & 0xffff; }),
            with_ids({"segment-ids-cut"_id, 8}, [](int32_t id) { return id & 0xff; }),
            with_ids("segment-ids-as-floats"_id,
                     [](int32_t id) { return std::bit_cast<int32_t>(static_cast<float>(id)); }),
            {{"segment-ids-of-others"_id, "keys", "queries"},
             [](AttentionProblem& p) { copy_ids(p.q_segments, p.kv_segments); }},
            {{"segment-ids-of-others"_id, "queries", "keys"},
             [](AttentionProblem& p) { copy_ids(p.kv_segments, p.q_segments); }},
            {"segment-ids-share-stride"_id, read_with_query_stride, c.q_len != c.kv_len}};
  }
};

}  // namespace

const Feature& segments_feature() {
  static const SegmentsFeature feature;
  return feature;
}

}  // namespace attncheck
