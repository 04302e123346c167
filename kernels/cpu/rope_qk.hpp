// RoPE of Q and K on the host. Each step is a small virtual function, so that a planted fault replaces just
// one.
#pragma once

#include <span>

#include "kernels/common/kernel.hpp"
#include "kernels/cpu/elements.hpp"

namespace attncheck::kernels {

class RopeQk : public RopeQkKernel {
 public:
  using Call = attncheck_rope_qk;

  void forward(const Call& call, attncheck_context& context) const override;
  void backward(const Call& call, attncheck_context& context) const override;

 protected:
  struct Channels {
    int64_t first, second;
  };
  struct Turn {
    float cos, sin;
  };
  // One head of one token.
  struct Row {
    const attncheck_tensor &in, &out;
    int64_t from, to;

    float load(int64_t channel) const { return load_element(in, from + channel * in.stride[3]); }
    void store(int64_t channel, float value) const {
      store_element(out, to + channel * out.stride[3], value);
    }
  };

  virtual int64_t position_of(const Call& call, int64_t b, int64_t t) const;
  virtual float frequency_of(const Call& call, int64_t pair) const;
  virtual float angle_of(const Call& call, int64_t position, float frequency) const;
  virtual int64_t table_offset(const Call& call, const attncheck_tensor& table, int64_t b, int64_t position,
                               int64_t pair) const;
  virtual Channels channels_of(const Call& call, int64_t pair) const;
  // own * cos + partner * sin, before the last rounding.
  virtual float combine(const Call& call, float own, float partner, Turn turn) const;
  virtual void rotate_pair(const Call& call, const Row& row, Channels channels, Turn turn) const;
  virtual void pass_through(const Call& call, const Row& row) const;
  virtual void rotate_head(const Call& call, const Row& row, std::span<const Turn> turns) const;
  // Turns q and k into q_out and k_out, with sines of that sign.
  virtual void rotate(const Call& call, float direction) const;

  // The backward pass as a forward one.
  static Call on_gradients(Call call);
};

}  // namespace attncheck::kernels
