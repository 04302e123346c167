#include "fuzz/shrink/saved_tensors.hpp"

#include "fuzz/case/given_call.hpp"
#include "fuzz/shrink/neighbours.hpp"

namespace attncheck {
namespace {

using Kept = std::vector<Index>;

// Something that a call has several of, and of which any may be dropped.
struct CallAxis {
  std::function<Index(const CaseFile&)> count;
  std::function<CaseFile(const CaseFile&, const Kept&)> keeping;
  Index least = 1;  // that the kernel declares
};

// `picks` count among the file's present entries.
CaseFile narrowed_to(const CaseFile& file, const Picks& picks) {
  CaseFile part = file;
  part.subject = picked_case(file.subject, picks);
  for (const auto& [dim, kept] : picks) {
    const auto before = file.call->picks.find(dim);
    Kept& own = part.call->picks[dim] = kept;
    for (Index& index : own) index = before == file.call->picks.end() ? index : before->second[index];
  }
  return part;
}

CallAxis along(const std::vector<Dim>& dims, const SizeSet& declared = SizeSet::any()) {
  const auto count = [=](const CaseFile& file) {
    const Index size = file.subject.*size_field(dims.front());
    return file.subject.*size_field(dims.back()) == size ? size : 0;
  };
  const auto keeping = [=](const CaseFile& file, const Kept& kept) {
    Picks picks;
    for (const Dim dim : dims) picks[dim] = kept;
    return narrowed_to(file, picks);
  };
  return {count, keeping, declared.at_least(1).value_or(1)};
}

CaseFile with_heads(const CaseFile& file, const Kept& kv_heads, const Kept& members) {
  Kept heads;
  for (const Index kv_head : kv_heads) {
    for (const Index member : members)
      heads.push_back(kv_head * (file.subject.heads / file.subject.kv_heads) + member);
  }
  return narrowed_to(file, {{Dim::kHeads, heads}, {Dim::kKvHeads, kv_heads}});
}

CallAxis groups_of_heads() {
  return {[](const CaseFile& file) { return file.subject.kv_heads; },
          [](const CaseFile& file, const Kept& kept) {
            return with_heads(file, kept, all_indices(file.subject.heads / file.subject.kv_heads));
          }};
}

CallAxis heads_in_a_group() {
  return {[](const CaseFile& file) { return file.subject.heads / file.subject.kv_heads; },
          [](const CaseFile& file, const Kept& kept) {
            return with_heads(file, all_indices(file.subject.kv_heads), kept);
          }};
}

// Of a cached prompt's chunk: each query goes with its own key, so that the others see what they saw.
CallAxis new_tokens() {
  return {
      [](const CaseFile& file) { return file.subject.q_len < file.subject.kv_len ? file.subject.q_len : 0; },
      [](const CaseFile& file, const Kept& kept) {
        const Index cached = file.subject.kv_len - file.subject.q_len;
        Kept keys = all_indices(cached);
        for (const Index query : kept) keys.push_back(cached + query);
        return narrowed_to(file, {{Dim::kQueries, kept}, {Dim::kKeys, keys}});
      }};
}

// Where the kernel takes no fewer channels, they can still be zero.
CallAxis nonzero_channels(Dim dim) {
  const auto present = [=](const CaseFile& file) {
    for (const Picks* picks : {&file.call->nonzero, &file.call->picks}) {
      if (picks->contains(dim)) return picks->at(dim);
    }
    return all_indices(file.subject.*size_field(dim));
  };
  return {[=](const CaseFile& file) { return std::ssize(present(file)); },
          [=](CaseFile file, Kept kept) {
            const Kept before = present(file);
            for (Index& index : kept) index = before[index];
            file.call->nonzero[dim] = kept;
            return file;
          }};
}

// Whether the step from `c` changes what a saved call is given, and no more than its options.
bool changes_only_options(const Case& c, const Case& next) {
  constexpr std::array<std::string_view, 8> kOfTheValues{"dtype",  "bias_dtype", "q_dtype", "kv_dtype",
                                                         "scales", "scales_q",   "seed",    "segment_len"};
  return std::ranges::none_of(case_fields(), [&](const Field& field) {
    if (field.get(next) == field.get(c) || !field.matters(next)) return false;
    return is_shape_field(field) || std::ranges::count(kOfTheValues, field.name) > 0 ||
           (field.fills_a_tensor() && !field.is_default(next) && !field.is_listed(next));
  });
}

class CallShrinker {
 public:
  CallShrinker(CaseFile failing, const Scope& scope, const CallTest& fails)
      : best_(std::move(failing)), scope_(scope), declared_(scope.declaration.attention), fails_(fails) {}

  CaseFile drop_entries() {
    for (CaseFile before; before != best_;) {
      before = best_;
      for (const CallAxis& axis : {along({Dim::kBatch}), groups_of_heads(), heads_in_a_group()}) drop(axis);
      drop_options();
      drop(along({Dim::kQueries, Dim::kKeys}, declared_.q_lengths));
      drop(new_tokens());
      drop(along({Dim::kQueries}, declared_.q_lengths));
      drop(along({Dim::kKeys}, declared_.kv_lengths));
      drop(along({Dim::kChannels, Dim::kValueChannels}, declared_.head_dims));
      // A finding would otherwise seem to need two head dims.
      if (best_.subject.head_dim != best_.subject.v_head_dim)
        drop(along({Dim::kChannels}, declared_.head_dims));
      if (best_.subject.head_dim != best_.subject.v_head_dim)
        drop(along({Dim::kValueChannels}, declared_.v_head_dims));
    }
    return best_;
  }

  CaseFile simplify_values() {
    for (const Dim dim : {Dim::kChannels, Dim::kValueChannels}) drop(nonzero_channels(dim));
    for (const std::string name : {"v", "k", "q", "do", "bias"}) {
      if ((name == "do" && !best_.subject.backward) || (name == "bias" && best_.subject.bias == Bias::kNone))
        continue;
      for (const Simplified level :
           {Simplified::kZeros, Simplified::kSigns, Simplified::kWholeNumbers, Simplified::kThreeBits}) {
        // No other plain value is a code times its scale.
        if (best_.subject.kv_dtype && level != Simplified::kZeros) break;
        CaseFile plainer = best_;
        plainer.call->simplified[name] = level;
        if (plainer == best_ || attempt(plainer)) break;
      }
    }
    return best_;
  }

 private:
  bool attempt(CaseFile file) {
    file.subject = with_declared_alignment(file.subject, best_.subject, declared_);
    // Queries before the first key would be another situation than the user's.
    const auto starts_before_keys = [](const Case& c) { return c.uses_positions() && c.q_offset() < 0; };
    if (starts_before_keys(file.subject) && !starts_before_keys(best_.subject)) return false;
    if (file == best_ || !scope_.admits(file.subject) || !fails_(file)) return false;
    best_ = std::move(file);
    return true;
  }

  // Drops ever shorter runs, the last first: under a causal mask the earlier rows then stay as they were.
  void drop(const CallAxis& axis) {
    // Of a long axis that must stay long, only the runs at the ends are tried.
    constexpr Index kRunsAtEachEnd = 12;
    const auto count = [&] { return axis.count(best_); };
    for (Index first = 0; count() > axis.least && first + axis.least <= count() && first < 4 * axis.least;
         first += axis.least) {
      Kept kept = all_indices(axis.least);
      for (Index& index : kept) index += first;
      attempt(axis.keeping(best_, kept));
    }
    for (auto run = static_cast<Index>(std::bit_floor(static_cast<uint64_t>(count()))); run > 0; run /= 2) {
      for (Index number = ceil_div(count(), run) - 1, failed = 0; number >= 0 && run < count(); --number) {
        if (failed >= kRunsAtEachEnd && number >= kRunsAtEachEnd) continue;
        Kept kept = all_indices(count());
        std::erase_if(kept, [&](Index index) { return index / run == number; });
        failed += attempt(axis.keeping(best_, kept)) ? 0 : 1;
      }
    }
  }

  void drop_options() {
    for (bool progressed = true; progressed;) {
      progressed = std::ranges::any_of(smaller_neighbours(best_.subject, scope_), [&](const Case& next) {
        CaseFile simpler = best_;
        simpler.subject = next;
        return changes_only_options(best_.subject, next) && attempt(simpler);
      });
    }
  }

  CaseFile best_;
  const Scope& scope_;
  const OpDeclaration& declared_;
  const CallTest& fails_;
};

}  // namespace

CaseFile with_fewest_entries(CaseFile failing, const Scope& scope, const CallTest& fails) {
  return CallShrinker(std::move(failing), scope, fails).drop_entries();
}

CaseFile with_plainest_values(CaseFile failing, const Scope& scope, const CallTest& fails) {
  return CallShrinker(std::move(failing), scope, fails).simplify_values();
}

}  // namespace attncheck
