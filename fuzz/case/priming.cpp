#include "fuzz/case/priming.hpp"

#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"

namespace attncheck {
namespace {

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
    for (const Feature* feature : features())
      attempt([&](Case& c) {
        feature->vary(priming, c);
        feature->take_conventions(declaration_.of(c.op), c);
      });
    attempt([&](Case& c) { operation_of(c.op).vary(priming, c); });
    change_tensors(priming);
    change_size(priming);
    return c_;
  }

 private:
  // Returns whether the change is declared, and so was made.
  bool attempt(const std::function<void(Case&)>& change) {
    Case other = c_;
    change(other);
    if (other == c_) return false;
    other = canonical(other);
    if (other == c_ || contradiction(other) != nullptr || undeclared_field(declaration_, other) != nullptr)
      return false;
    c_ = other;
    return true;
  }

  void change_tensors(Priming priming) {
    if (priming == Priming::kResults) {
      attempt([](Case& c) { c.return_lse = !c.return_lse; });
      attempt([](Case& c) { c.backward = !c.backward; });
    } else if (priming == Priming::kType) {
      for (const DType type : {DType::kBf16, DType::kFp16, DType::kFp32}) {
        if (type != c_.dtype && attempt([&](Case& c) { c = with_type(c, type); })) break;
      }
    } else if (priming == Priming::kStrides) {
      if (attempt([](Case& c) { toggle(c.layout, Layout::kBshd); })) return;
      for (View Case::*view : kViewMembers) attempt([&](Case& c) { toggle(c.*view, View::kPadded); });
    } else if (priming == Priming::kViews) {
      attempt([](Case& c) {
        for (View Case::*view : kViewMembers) c.*view = View::kDense;
      });
    }
  }

  static Case with_type(const Case& c, DType type) {
    return with_field(c, field_named("dtype"), std::string(format_of(type).name));
  }

  void change_size(Priming priming) {
    const OpDeclaration& d = declaration_.of(c_.op);
    const bool cross = d.has(ATTNCHECK_CROSS);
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
      if (priming == Priming::kConfig) c.config = c.config == 0 ? 1 : c.config / 2;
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
  Case reseeded = other;
  ++reseeded.seed;
  if (contradiction(reseeded) == nullptr && undeclared_field(declaration, reseeded) == nullptr)
    return reseeded;
  // Another seed draws other lengths, which may not suit the kernel.
  other = spelled_out(other);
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
