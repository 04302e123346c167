#include "tools/bench/suites.hpp"

#include "fuzz/case/feature.hpp"
#include "fuzz/case/fields.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/case/scope.hpp"
#include "reference/bad_input.hpp"
#include "reference/masks.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

// Enough to find a kernel that is wrong at this size, in about the time that the inputs take to draw.
constexpr Index kJudgedRows = 16;
constexpr Index kDecodeQueries = 8;

Case attention(Index batch, Index heads, Index queries, Index keys, Index dim) {
  Case c;
  c.batch = batch;
  c.heads = c.kv_heads = heads;
  c.q_len = queries;
  c.kv_len = keys;
  c.head_dim = c.v_head_dim = dim;
  c.backward = true;
  c.judged_rows = kJudgedRows;
  return c;
}

Case causal(Case c) {
  c.causal = true;
  return c;
}

std::vector<BenchCase> dense() {
  std::vector<Case> shapes;
  for (const Index dim : {64, 128, 256}) {
    for (const Index length : {1024, 4096, 16384})
      shapes.push_back(attention(16384 / length, 2048 / dim, length, length, dim));
  }
  shapes.push_back(attention(1, 32, 6144, 6144, 128));
  std::vector<BenchCase> cases;
  for (const Case& shape : shapes) cases.insert(cases.end(), {{"full", shape}, {"causal", causal(shape)}});
  return cases;
}

std::vector<BenchCase> ltx2() {
  return {{"video", attention(1, 32, 6144, 6144, 128)},
          {"text", attention(1, 32, 6144, 1024, 128)},
          {"cross-modal", attention(1, 32, 6144, 126, 64)},
          {"cross-modal", attention(1, 32, 126, 6144, 64)},
          {"audio", attention(1, 32, 126, 126, 64)}};
}

std::vector<BenchCase> rope() {
  std::vector<BenchCase> cases;
  for (const DType tables : {DType::kBf16, DType::kFp32}) {
    for (const Index tokens : {126, 6144, 24576}) {
      Case c = attention(1, 32, tokens, tokens, tokens == 126 ? 64 : 128);
      c.op = Op::kRope;
      c.table_dtype = tables;
      cases.push_back({tables == DType::kBf16 ? "bf16 tables" : "fp32 tables", canonical(c)});
    }
  }
  return cases;
}

// Each sequence's last tokens, over a cache of shuffled pages.
Case served(Index batch, Index queries, Index keys) {
  Case c = causal(attention(batch, 32, queries, keys, 128));
  c.kv_heads = 8;
  c.backward = false;
  c.causal_align = CausalAlign::kBottomRight;
  c.kv_lens = KvLens::kFull;
  c.kv_storage = Storage::kPaged;
  c.page_table = Pages::kShuffled;
  return c;
}

std::vector<BenchCase> serving() {
  Case uneven = served(32, 1, 8192);
  uneven.kv_lens = KvLens::kUneven;
  // Normal values average out over so many keys, until the bound cannot tell the output from zeros.
  Case longest = served(1, 1, 32768);
  longest.values = Values::kPeaked;
  std::vector<BenchCase> cases;
  for (Case c : {longest, served(16, 1, 8192), served(128, 1, 2048), served(256, 1, 256), uneven,
                 served(32, 4, 4096)}) {
    cases.push_back({"decode", canonical(c)});
    c.kv_dtype = DType::kE4m3;
    c.scales = Scales::kTensor;
    cases.push_back({"fp8 decode", canonical(c)});
  }
  for (Case c : {served(16, 1024, 1024), served(4, 4096, 4096), served(8, 512, 8192)}) {
    c.q_storage = Storage::kPacked;
    cases.push_back({"paged prefill", canonical(c)});
    c.kv_storage = Storage::kPacked;
    cases.push_back({"packed prefill", canonical(c)});
  }
  return cases;
}

// The 320 cases by which ROCm/pytorch PR 2957 chose its launch configuration.
std::vector<BenchCase> sweep() {
  std::vector<BenchCase> cases;
  for (const Index batch : {1, 2, 4, 8}) {
    for (const Index heads : {16, 32}) {
      for (const Index length : {512, 1024, 2048, 4096}) {
        const Case full = attention(batch, heads, length, length, 128);
        Case alibi = causal(full);
        alibi.alibi = Alibi::kStandard;
        cases.insert(cases.end(), {{"full", full}, {"causal", causal(full)}, {"alibi", alibi}});
        for (Index reach = 128; reach < length; reach *= 2) {
          Case window = causal(full);
          Case prefix = causal(full);
          window.window_left = prefix.prefix = reach;
          cases.insert(cases.end(), {{"window", window}, {"prefix", prefix}});
        }
      }
    }
  }
  return cases;
}

// In one head, over the batch, going by the lengths and the positions alone.
struct Seen {
  Index pairs = 0, keys = 0;
};

Seen seen_in(const Case& c) {
  Case by_position = c;
  for (const Feature* feature : features()) {
    if (!feature->operands.empty()) feature->turn_off(by_position);
  }
  AttentionProblem p = problem_with_features(by_position);
  const Case listed = spelled_out(c);
  Seen seen;
  for (Index b = 0; b < c.batch; ++b) {
    const Index queries = listed.listed_q_lens.empty() ? c.q_len : listed.listed_q_lens[b];
    const Index keys = listed.listed_kv_lens.empty() ? c.kv_len : listed.listed_kv_lens[b];
    p.q_offset = c.is_per_sequence() ? keys - queries : c.q_offset();
    Index counted = 0;  // neither end of a query's keys comes before that of the query before it
    for (Index i = 0; i < queries; ++i) {
      const KeyRange reach = common_keys(positions_in_reach(p, 0, i), {0, keys});
      seen.pairs += reach.size();
      seen.keys += common_keys(reach, {counted, keys}).size();
      counted = reach.end;
    }
  }
  return seen;
}

}  // namespace

std::vector<BenchCase> bench_suite(std::string_view name) {
  const std::vector<std::string_view> names{"dense", "ltx2", "rope", "serving", "sweep"};
  constexpr std::array kSuites{dense, ltx2, rope, serving, sweep};
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) throw BadInput(unknown_name("suite", name, names));
  return kSuites[static_cast<size_t>(found - names.begin())]();
}

std::vector<BenchCase> moved_to(const std::vector<BenchCase>& cases, const Field& field,
                                const std::vector<FieldValue>& values) {
  std::vector<BenchCase> moved;
  for (const FieldValue& value : values) {
    for (const auto& [pattern, subject] : cases) {
      const Case c = canonical(with_field(subject, field, value));
      if (contradiction(c) == nullptr) moved.push_back({pattern, c});
    }
  }
  return moved;
}

std::vector<BenchCase> bench_suite(std::string_view name, const std::vector<Condition>& where) {
  std::vector<BenchCase> cases = bench_suite(name);
  for (const Condition& condition : where) {
    const bool movable = condition.lists_values_of("dtype") || condition.lists_values_of("head_dim");
    if (!movable ||
        std::ranges::any_of(cases, [&](const BenchCase& c) { return condition.holds(c.subject); }))
      continue;
    std::vector<FieldValue> values;
    for (const Condition::Span& span : condition.spans) {
      if (span.first == span.last) values.push_back(span.first);
    }
    cases = moved_to(cases, *condition.field, values);
  }
  const Scope scope{{}, where};
  std::erase_if(cases, [&](const BenchCase& c) { return !scope.selects(c.subject); });
  return cases;
}

bool counts_bytes(const Case& c) {
  return c.op != Op::kAttention || (c.is_paged() && c.q_len <= kDecodeQueries);
}

double work_of(const Case& c) {
  if (c.op != Op::kAttention) {
    // Only the rows in use are read of a table that has one for each position.
    Case in_use = c;
    in_use.max_position = std::min(c.max_position, c.batch * c.q_len);
    Index bytes = 0;
    for (const Operand& operand : operation_of(c.op).operands()) {
      if (operand.pass == Pass::kForward)
        bytes += element_count(operand.shape_in(in_use)) * element_bytes(operand.type_in(c));
    }
    return static_cast<double>(bytes);
  }
  const Seen seen = seen_in(c);
  const Index channels = c.head_dim + c.v_head_dim;
  if (!counts_bytes(c)) return 2 * static_cast<double>(c.heads * channels) * static_cast<double>(seen.pairs);
  return static_cast<double>(seen.keys * c.kv_heads * channels * element_bytes(c.kv_dtype.value_or(c.dtype)));
}

}  // namespace attncheck
