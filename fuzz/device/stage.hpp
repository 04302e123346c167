// The tensors of one call on the kernel's device, among guard bands that are compared afterwards.
#pragma once

#include <attncheck/plugin.h>

#include <deque>
#include <vector>

#include "fuzz/case/views.hpp"
#include "fuzz/device/device.hpp"

namespace attncheck {

// Whether an output's element still holds the poison that it started with.
bool is_poison(float value);

// Memory that one case after another uses, since allocating is slow on a GPU.
class StageMemory {
 public:
  // With exact allocations each tensor has its own and no guard bands, which would hide overruns from a
  // sanitizer.
  // An image of more than `most_pinned_bytes` is held only once, and is not pinned.
  StageMemory(std::unique_ptr<Device> device, bool exact_allocations, size_t most_pinned_bytes = 256'000'000)
      : device_(std::move(device)), exact_(exact_allocations), most_pinned_bytes_(most_pinned_bytes) {}

  Device& device() const { return *device_; }

  // For a diagnosis: until the next call of this, zeros take the place of NaN in "workspace", or in the gaps,
  // guard bands and unwritten elements of the tensors of these names, which spaces separate.
  void clear_only(std::string names) { cleared_ = std::move(names); }

  // No stage may be using it. The next one allocates what it needs.
  void release() { tensors_ = workspace_ = before_ = after_ = {}; }

 private:
  friend class Stage;

  enum class Place : uint8_t { kDevice, kPinned, kPageable };

  struct Pool {
    Block block;
    size_t bytes = 0;
    Place place = Place::kDevice;
  };

  std::unique_ptr<Device> device_;
  bool exact_;
  size_t most_pinned_bytes_;
  std::string cleared_;
  Pool tensors_, workspace_, before_, after_;
};

struct TensorSpec {
  const char* name;
  Shape shape;
  DType type;
  View view = View::kDense;
  Layout layout = Layout::kBhsd;
  Dims dims = kLikeQ;

  // A pool that is too large to fill has values for these pages alone, which ascend and end with its last.
  // `shape` counts just them. The others are untouched memory if `maps_all_pages`, or else no memory at all.
  std::vector<Index> pages{};
  bool maps_all_pages = false;
};

class Stage {
 public:
  Stage(StageMemory& memory, Index align) : memory_(memory), align_(align) {}

  // First name each tensor and the place for its description. An input's values, which must outlive
  // `lay_out`, are floats for a floating-point type.
  void input(attncheck_tensor& tensor, const TensorSpec& spec, const void* values) {
    add(tensor, spec, values, Role::kInput);
  }
  void output(attncheck_tensor& tensor, const TensorSpec& spec) { add(tensor, spec, nullptr, Role::kOutput); }
  // An input that the kernel may write to.
  void in_out(attncheck_tensor& tensor, const TensorSpec& spec, const void* values) {
    add(tensor, spec, values, Role::kInOut);
  }
  // A view of `whole` with the spec's shape and dims, from `origin`, taking every `step`-th index of axis 0.
  void alias(attncheck_tensor& tensor, const TensorSpec& spec, const attncheck_tensor& whole,
             const Shape& origin, Index step = 1) {
    aliases_.push_back({&tensor, spec, &whole, origin, step});
  }
  // The place for the description of a tensor that the kernel gets only through views.
  attncheck_tensor& unlisted() { return unlisted_.emplace_back(); }

  // Allocates, and fills in the descriptions.
  void lay_out(bool zero_outputs);
  // Gives each tensor the values that `other`, which has the same tensors and is not laid out, was given.
  void take_values(const Stage& other, bool zero_outputs);
  // It replaces an earlier one.
  void* allocate_workspace(size_t bytes);

  // These three only queue work on the device's stream, unless the image is large.
  void upload();
  void dirty_workspace();
  void download();

  // After a download has finished: what changed that should not have, or "". From then on, only the outputs
  // in `still_writable` may change again.
  std::string damage(std::span<const attncheck_tensor* const> still_writable = {});
  // An output's values, as `damage` found them. Zeros in one that is `sparse` take no memory.
  Tensor<float> read(const attncheck_tensor& output, bool sparse = false) const;
  // After the last pass. Only these outputs, and the inputs that the kernel may write to, can then be read.
  void keep_only(std::span<const attncheck_tensor* const> outputs);

 private:
  // A stretch of device memory and its copy in the host images.
  struct Piece {
    std::byte* address = nullptr;
    size_t image = 0, bytes = 0;
    size_t first_element = 0;  // from the piece's start
  };

  using Place = StageMemory::Place;
  enum class Role : uint8_t { kInput, kOutput, kInOut };

  struct Alias {
    attncheck_tensor* tensor;
    TensorSpec spec;
    const attncheck_tensor* whole;
    Shape origin;
    Index step;
  };

  struct Slot {
    attncheck_tensor* tensor;
    TensorSpec spec;
    const void* values;
    Role role;
    Geometry geometry;
    bool writable;
    std::vector<Piece> pieces{};  // one for each slab
  };

  void add(attncheck_tensor& tensor, const TensorSpec& spec, const void* values, Role role);
  bool has_fence(const Slot& slot) const;
  bool shares_pool(const Slot& slot) const;
  void plan_pieces(Slot& slot);
  void allocate_alone(Slot& slot);
  void allocate_pages(Slot& slot);
  void write_images(bool zero_outputs);
  const Slot& slot_of(const attncheck_tensor* tensor) const;
  void write_image(const Slot& slot, bool zero_outputs);
  size_t image_end(const Slot& slot) const;
  void transfer(size_t first, size_t end, std::byte* host, bool to_device);
  void wait();
  std::string take_back(std::span<Slot> slots, size_t first, size_t end);
  std::string describe_change(size_t image_offset) const;
  std::byte* grown(StageMemory::Pool& pool, size_t bytes, Place place);
  static Extent solid_part(const Slot& slot);
  static size_t row_in_image(const Slot& slot, Index b, Index h, Index i);

  StageMemory& memory_;
  Index align_;
  std::vector<Slot> slots_;
  std::vector<Alias> aliases_;
  std::deque<attncheck_tensor> unlisted_;
  std::vector<Piece> transfers_;
  std::vector<Block> own_blocks_;
  size_t image_bytes_ = 0;
  std::byte *before_ = nullptr, *after_ = nullptr;
  // A large image goes to and from a GPU one tensor at a time, through `after_`.
  bool by_tensor_ = false;
  Piece workspace_;
};

}  // namespace attncheck
