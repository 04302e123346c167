#include "fuzz/cases/priming.hpp"

#include <cmath>

#include "reference/fields.hpp"

namespace attncheck {
namespace {

Index another(Index number) { return number == 0 ? 1 : number / 2; }

// A buffer or a plan that is made for one size is too small for the next, so the smaller size comes first.
Index neighbour_in(const SizeSet& sizes, Index size) {
  return sizes.at_most(size - 1).value_or(sizes.at_least(size + 1).value_or(size));
}

template <class Enum>
void toggle(Enum& choice, Enum on) {
  choice = choice == Enum{} ? on : Enum{};
}

class Primer {
 public:
  Primer(const Case& c, const Declaration& declaration) : c_(c), declaration_(declaration) {}

  Case changed_in(Priming priming) {
    if (priming != Priming::kOptions) {
      change_option(priming);
      change_tensors(priming);
      change_size(priming);
      return c_;
    }
    for (const Priming option :
         {Priming::kScale, Priming::kSoftcap, Priming::kCausal, Priming::kWindow, Priming::kPrefix}) {
      change_option(option);
    }
    return c_;
  }

 private:
  // Returns whether the change is declared, and so was made.
  bool attempt(const std::function<void(Case&)>& change) {
    Case other = c_;
    change(other);
    other = canonical(other);
    if (other == c_ || contradiction(other) != nullptr || undeclared_field(declaration_, other) != nullptr)
      return false;
    c_ = other;
    return true;
  }

  void change_option(Priming priming) {
    attempt([&](Case& c) {
      const double scale = c.scale.value_or(1 / std::sqrt(static_cast<double>(c.head_dim)));
      if (priming == Priming::kScale) c.scale = scale == 0 ? 1 : scale / 2;
      if (priming == Priming::kSoftcap) c.softcap = c.softcap == 1.0 ? 2 : 1;
      if (priming == Priming::kCausal) c.causal = !c.causal;
      if (priming == Priming::kPrefix) c.prefix = c.prefix > 0 ? c.prefix / 2 : c.kv_len;
      if (priming == Priming::kWindow) {
        if (c.window_right) c.window_right = another(*c.window_right);
        c.window_left = c.window_left ? another(*c.window_left) : 0;
      }
      if (priming == Priming::kConfig) c.config = another(c.config);
    });
  }

  void change_tensors(Priming priming) {
    if (priming == Priming::kSideInputs) {
      attempt([](Case& c) { toggle(c.segments, Segments::kPacked); });
      attempt([](Case& c) { toggle(c.kv_lens, KvLens::kRandom); });
      attempt([](Case& c) { toggle(c.alibi, Alibi::kRandom); });
      constexpr Index kMostPairs = 1 << 20;
      if (c_.batch * c_.heads * c_.q_len > kMostPairs / c_.kv_len) return;
      attempt([](Case& c) { toggle(c.mask, Mask::kRandom); });
      attempt([](Case& c) { toggle(c.bias, Bias::kNormal); });
    } else if (priming == Priming::kOutputs) {
      attempt([](Case& c) { c.return_lse = !c.return_lse; });
      attempt([](Case& c) { c.backward = !c.backward; });
    } else if (priming == Priming::kType) {
      for (const DType type : {DType::kBf16, DType::kFp16, DType::kFp32}) {
        if (type != c_.dtype && attempt([&](Case& c) { c = with_type(c, type); })) break;
      }
    } else if (priming == Priming::kStrides) {
      if (attempt([](Case& c) { toggle(c.layout, Layout::kBshd); })) return;
      for (View Case::*view : kViewMembers) attempt([&](Case& c) { toggle(c.*view, View::kPadded); });
    }
  }

  static Case with_type(const Case& c, DType type) {
    const Field& field = field_named("dtype");
    return with_field(c, field, std::string(field.choices[static_cast<size_t>(type)]));
  }

  void change_size(Priming priming) {
    const OpDeclaration& d = declaration_.of(c_.op);
    const bool cross = c_.op == Op::kAttention && d.has(ATTNCHECK_CROSS);
    attempt([&](Case& c) {
      if (priming == Priming::kBatch) c.batch = neighbour_in(SizeSet::any(), c.batch);
      if (priming == Priming::kHeads) {
        const Index group = c.heads / c.kv_heads;
        c.kv_heads = neighbour_in(SizeSet::any(), c.kv_heads);
        c.heads = c.kv_heads * group;
      }
      if (priming == Priming::kQLen) c.q_len = neighbour_in(d.q_lengths, c.q_len);
      if (priming == Priming::kQLen && !cross) c.kv_len = c.q_len;
      if (priming == Priming::kKvLen) c.kv_len = neighbour_in(d.kv_lengths, c.kv_len);
      if (priming == Priming::kHeadDim) {
        const Index narrower = neighbour_in(d.head_dims, c.head_dim);
        if (c.v_head_dim == c.head_dim) c.v_head_dim = narrower;
        c.head_dim = narrower;
      }
      if (priming == Priming::kMesh) c.mesh = neighbour_in(d.meshes, c.mesh);
    });
  }

  Case c_;
  const Declaration& declaration_;
};

}  // namespace

Case priming_case(const Case& c, const Declaration& declaration) {
  Case other = Primer(c, declaration).changed_in(c.primed_by);
  other.primed = false;
  other.primed_by = Priming::kValues;
  ++other.seed;
  return other;
}

std::vector<Priming> primings_of(const Case& c, const Declaration& declaration) {
  const Case plain = canonical(c);
  std::vector<Priming> primings{Priming::kValues};
  for (int n = 1; n <= static_cast<int>(Priming::kConfig); ++n) {
    const auto priming = static_cast<Priming>(n);
    if (Primer(plain, declaration).changed_in(priming) != plain) primings.push_back(priming);
  }
  return primings;
}

}  // namespace attncheck
