// Kernels with launch configurations, some of them wrong. A configuration's name says what it does.
#include <csignal>
#include <cstring>
#include <string_view>

#include "kernels/cpu/listing.hpp"

namespace attncheck::kernels {
namespace {

// A shape that the tests time, and their short gates do not reach.
bool is_large(const Call& call) { return call.q.shape[0] * call.q.shape[1] == 6 && call.k.shape[2] == 700; }

template <const auto& kNames>
class Tunable : public Flash {
 public:
  std::string refusal(const Call& call) const override {
    if (is(call, "refuses-gradients") && present(call.d_out)) return "no gradients";
    return is(call, "refuses") ? "out of shared memory" : "";
  }

  void forward(const Call& call, attncheck_context& context) const override {
    tile_ = is(call, "small-tiles") ? 16 : 64;
    if (is(call, "crashes-when-large") && is_large(call)) std::raise(SIGSEGV);
    Flash::forward(call, context);
  }

  void backward(const Call& call, attncheck_context& context) const override {
    Flash::backward(call, context);
    if (is(call, "clears-v-when-large") && is_large(call))
      std::memset(call.v.data, 0, static_cast<size_t>(element_count(call.v) * element_bytes(call.v.dtype)));
  }

 protected:
  int64_t key_tile() const override { return tile_; }

  bool sees(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    const bool in_tail = n >= call.k.shape[2] / 4 * 4;
    const bool in_last_head = query.b == call.q.shape[0] - 1 && query.h == call.q.shape[1] - 1;
    if (is(call, "drops-the-tail") && in_tail) return false;
    if (is(call, "wrong-when-large") && is_large(call) && in_last_head && n % 2 == 1) return false;
    return Flash::sees(query, n);
  }

  void finish(const Query& query, Running& running) const override {
    if (is(query.call, "skips-a-row-when-large") && is_large(query.call) && query.h == 1 && query.i == 333)
      return;
    Flash::finish(query, running);
  }

 private:
  static bool is(const Call& call, std::string_view name) { return kNames[call.config] == name; }

  mutable int64_t tile_ = 64;
};

template <const auto& kNames>
Listing tunable(const char* name) {
  Listing listing = cpu_listing<Tunable<kNames>>(name, "");
  listing.attention_declaration.configs = kNames;
  return listing;
}

// NOLINTBEGIN(modernize-avoid-c-arrays): the header takes lists that end in NULL
constexpr const char* kRight[]{"usual", "small-tiles", nullptr};
constexpr const char* kMixed[]{"usual", "drops-the-tail", "small-tiles", "refuses", "<b>&|\x1b[31m", nullptr};
constexpr const char* kBadDefault[]{"drops-the-tail", "small-tiles", nullptr};
constexpr const char* kLate[]{"usual",
                              "crashes-when-large",
                              "wrong-when-large",
                              "skips-a-row-when-large",
                              "clears-v-when-large",
                              "small-tiles",
                              nullptr};
constexpr const char* kNoGradients[]{"refuses-gradients", nullptr};
// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace
}  // namespace attncheck::kernels

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  using namespace attncheck::kernels;
  static const Catalogue catalogue = [] {
    Catalogue kernels;
    kernels.add(tunable<kRight>("right"));
    kernels.add(tunable<kMixed>("mixed"));
    kernels.add(tunable<kBadDefault>("bad-default"));
    kernels.add(tunable<kLate>("fails-late"));
    kernels.add(tunable<kNoGradients>("refuses-gradients"));
    static constexpr attncheck_range kHeadDim{4, 4, 1};
    Listing narrow = tunable<kRight>("narrow");
    narrow.backward = false;
    narrow.flags |= ATTNCHECK_ZEROED_OUTPUTS;
    narrow.attention_declaration.features = ATTNCHECK_CAUSAL;
    narrow.attention_declaration.dtypes = ATTNCHECK_FP32;
    narrow.attention_declaration.layouts = ATTNCHECK_LAYOUT_BSHD;
    narrow.attention_declaration.head_dims = {&kHeadDim, 1};
    kernels.add(narrow);
    return kernels;
  }();
  return catalogue.at(index);
}
