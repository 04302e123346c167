#include "fuzz/probe/specimens.hpp"

#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/interventions.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/second_faults.hpp"

namespace attncheck {
namespace {

// Plain values first, and then as many tiles and rows as tell something.
auto room_in(const AttentionEvidence& piece) {
  const Case& c = piece.subject;
  return std::tuple(std::min<Index>(c.v_head_dim, 6), c.values == Values::kNormal,
                    std::min<Index>(c.kv_len, 192) * std::min<Index>(c.batch * c.heads * c.q_len, 64),
                    std::min<Index>(c.head_dim, 32), is_gross(piece));
}

}  // namespace

const Relatives<AttentionEvidence>& Specimens::all() {
  if (all_) return *all_;
  Relatives<AttentionEvidence>& both = all_.emplace(near_);
  both.add(gatherer_.wide(near_.failing));
  first_scattered_ = both.failing.size();
  both.add(gatherer_.scattered(near_.failing));
  return both;
}

const Relatives<AttentionEvidence>& Specimens::with_more_options() {
  if (with_more_options_) return *with_more_options_;
  Relatives<AttentionEvidence>& both = with_more_options_.emplace(all());
  // On a short one every position of the queries can be tried.
  const auto is_short = [](const AttentionEvidence& piece) {
    return piece.subject.q_len + piece.subject.kv_len <= 48 && is_gross(piece);
  };
  const auto last_short = std::ranges::find_if(near_.failing.rbegin(), near_.failing.rend(), is_short);
  const bool has_room = last_short != near_.failing.rend() &&
                        std::min(last_short->subject.kv_len, last_short->subject.head_dim) >= 6;
  const Case from = has_room ? last_short->subject : both.failing.back().subject;
  // An option that fails where nothing else does has a fault of its own.
  const std::optional<AttentionEvidence> control = gatherer_.observe(without_options(runner_, from));
  std::vector<Enlargement> options = additions();
  if (control && gatherer_.resemblance(*control) == Outcome::kPass)
    std::erase_if(options, [&](const Enlargement& add) {
      return !gatherer_.changed(control->subject, {add}).failing.empty();
    });
  both.add(gatherer_.changed(from, options));
  for (const AttentionEvidence& piece :
       std::span(all().failing).last(std::min<size_t>(all().failing.size(), 4))) {
    std::optional<AttentionEvidence> mild =
        unless_cut_short(runner_, [&] { return with_mild_v_scale(runner_, piece); });
    if (mild && gatherer_.resemblance(*mild) == Outcome::kFail) both.failing.push_back(std::move(*mild));
  }
  // A mistake may need that case's uneven sizes to differ from its rivals, and LSE to show.
  const auto uneven = std::ranges::find_if(
      all().failing.begin() + first_scattered_, all().failing.end(), [](const AttentionEvidence& piece) {
        return piece.subject.batch > 1 && plain_work(piece.subject, 16) < 4e6;
      });
  if (uneven == all().failing.end()) return both;
  Case with_lse = uneven->subject;
  with_lse.return_lse = true;
  both.add(gatherer_.changed(is_declared(runner_, with_lse) ? with_lse : uneven->subject, options));
  return both;
}

const std::vector<AttentionEvidence>& Specimens::roomy() {
  constexpr size_t kMostPieces = 3;
  constexpr Index kMostCalls = 40;
  if (roomy_) return *roomy_;
  std::vector<const AttentionEvidence*> pieces;
  for (const AttentionEvidence& piece : all().failing) {
    if (can_take_probes(piece) && piece.subject.kv_len <= kMostCalls * piece.subject.v_head_dim)
      pieces.push_back(&piece);
  }
  std::ranges::stable_sort(pieces, std::greater{},
                           [](const AttentionEvidence* piece) { return room_in(*piece); });
  std::vector<AttentionEvidence>& best = roomy_.emplace();
  for (const AttentionEvidence* piece : std::span(pieces).first(std::min(pieces.size(), kMostPieces)))
    best.push_back(*piece);
  // A mistake of heads or sequences needs several of both.
  const auto most_heads = std::ranges::max_element(pieces, {}, [](const AttentionEvidence* piece) {
    const Case& c = piece->subject;
    return std::pair(c.values == Values::kNormal && c.v_head_dim >= 6, std::min<Index>(c.batch, 3) * c.heads);
  });
  if (most_heads - pieces.begin() >= std::ssize(best) && most_heads != pieces.end())
    best.push_back(**most_heads);
  for (const AttentionEvidence* piece : pieces) {
    if (piece >= all().failing.data() + first_scattered_ && piece->subject.v_head_dim >= 6 &&
        std::ranges::count(best, piece->subject, &AttentionEvidence::subject) == 0)
      best.push_back(*piece);
  }
  return best;
}

const std::vector<AttentionEvidence>& Specimens::stretched() {
  return stretched_
             ? *stretched_
             : stretched_.emplace(gatherer_.changed(near_.failing.front().subject, stretches()).failing);
}

bool bears_many_guesses(const std::vector<AttentionEvidence>& failing) {
  return failing.size() >= 3 && std::ranges::any_of(failing, [](const AttentionEvidence& piece) {
           const Case& c = piece.subject;
           return std::min({c.batch * c.heads * c.q_len, c.kv_len, c.head_dim}) >= 6 && is_gross(piece);
         });
}

}  // namespace attncheck
