// A large case's tensors, kept on the device for every mask and launch configuration of its shape.
#pragma once

#include <attncheck/plugin.h>

#include <set>

#include "fuzz/judge/judge.hpp"
#include "fuzz/run/device.hpp"

namespace attncheck {

// Heads are numbered through the batch: b * heads + h.
class ResidentTensors {
 public:
  explicit ResidentTensors(Device& device) : device_(device) {}

  // Whether the case is judged on sampled rows, and has dense, normal tensors and no side tensor but slopes.
  static bool can_hold(const Case& c);

  // The bits are those of build_attention, with dO random on every row. Draws only what is not there yet.
  void load(const Case& c, int threads);
  // Makes dO zero on these heads, but for the sampled rows, and random on all others.
  void confine_gradients(const std::vector<Index>& heads);
  // With poison, unless the kernel asks for zeros.
  void clear_outputs(bool zeros);

  // The options of the loaded case, in a problem whose tensors mean nothing.
  const AttentionProblem& options() const { return options_; }
  void describe(attncheck_attention& call) const;
  AttentionProblem problem_of(Index head) const;

  // Downloads the outputs, and returns those heads' parts. Throws CutShort if any element is not finite.
  std::vector<Results> results_of(const std::vector<Index>& heads);
  // Uploads each input that the kernel has changed, and returns the name of one, or nullptr.
  const char* repair_inputs();
  // Whether this is the configuration's first call on the tensors of this shape.
  bool note_call(Index config) { return called_.insert(config).second; }

 private:
  enum Name : uint8_t { kQ, kK, kV, kDo, kOut, kLse, kDq, kDk, kDv, kCount };

  struct Slot {
    Shape shape{}, stride{};
    DType type = DType::kBf16;
    size_t offset = 0, bytes = 0;  // no bytes: the case does not use it

    size_t row_offset(Index head, Index row) const;
  };

  void lay_out();
  void draw_head(Name input, Index head);
  void upload(Name input);
  void download(Name tensor);
  void require_finite(Name output) const;
  Tensor<float> head_of(Name tensor, const std::byte* image, Index head) const;
  std::byte* image_of(Name input) const { return images_.get() + slots_[input].offset; }

  Device& device_;
  int threads_ = 1;
  Case case_;
  std::optional<Case> drawn_;  // with only the fields that decide the tensors
  AttentionProblem options_;
  std::vector<Index> confined_;
  std::set<Index> called_;

  std::array<Slot, kCount> slots_;
  size_t slopes_offset_ = 0;
  Block memory_;               // all tensors, on the device
  Block images_, downloaded_;  // on the host: the inputs, and any one tensor
  size_t memory_bytes_ = 0, images_bytes_ = 0, downloaded_bytes_ = 0;
};

}  // namespace attncheck
