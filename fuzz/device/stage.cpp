#include "fuzz/device/stage.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "fuzz/case/declaration.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// Both are NaN in every type. They differ, so that a read of a guard band is not taken for a missing write.
constexpr uint16_t kGuardPattern = 0x7fd5;
constexpr int kPoisonByte = 0xff;

constexpr size_t kGuardBytes = 4096;
constexpr size_t kAlignment = 256;
// Pinning more takes longer than the faster copies save.
constexpr size_t kMostPinnedBytes = size_t{256} << 20;

size_t aligned(size_t bytes, size_t alignment = kAlignment) {
  return (bytes + alignment - 1) / alignment * alignment;
}

// Copies `count` elements between rows that may have gaps.
void copy_row(std::byte* to, Index to_stride, const std::byte* from, Index from_stride, Index count,
              Index size) {
  if (to_stride == 1 && from_stride == 1) {
    std::memcpy(to, from, static_cast<size_t>(count * size));
    return;
  }
  // With a constant size, memcpy is one instruction.
  const auto copy = [&](auto element) {
    constexpr Index kSize = sizeof element;
    for (Index c = 0; c < count; ++c)
      std::memcpy(to + c * to_stride * kSize, from + c * from_stride * kSize, kSize);
  };
  size == 1   ? copy(uint8_t{})
  : size == 2 ? copy(uint16_t{})
  : size == 4 ? copy(uint32_t{})
              : copy(uint64_t{});
}

void fill_with_guards(std::byte* image, size_t bytes) {
  parallel_parts(std::span(reinterpret_cast<uint16_t*>(image), bytes / 2),
                 [](std::span<uint16_t> part) { std::ranges::fill(part, kGuardPattern); });
}

bool same_bytes(const std::byte* a, const std::byte* b, size_t bytes) {
  std::atomic<bool> same = true;
  in_stretches(static_cast<Index>(bytes), 1, [&](Index first, Index end) {
    if (std::memcmp(a + first, b + first, static_cast<size_t>(end - first)) != 0) same = false;
  });
  return same;
}

}  // namespace

bool is_poison(float value) {
  constexpr uint32_t kSetInEveryType = 0xffff0000;
  return (std::bit_cast<uint32_t>(value) & kSetInEveryType) == kSetInEveryType;
}

void Stage::add(attncheck_tensor& tensor, const TensorSpec& spec, const void* values) {
  const Geometry geometry = geometry_of(spec.shape, element_bytes(spec.type), spec.view, spec.layout, align_);
  slots_.push_back({&tensor, spec, values, geometry, values == nullptr});
}

// Where nothing can be left unmapped, a guard band takes the fence's place.
bool Stage::has_fence(const Slot& slot) const {
  return ends_at_fence(slot.spec.view) && memory_.device().can_leave_unmapped();
}

bool Stage::shares_pool(const Slot& slot) const {
  return !memory_.exact_ && slot.geometry.slabs == 1 && !has_fence(slot);
}

void Stage::plan_pieces(Slot& slot) {
  const bool unguarded = memory_.exact_ && slot.geometry.slabs == 1;
  const size_t front = (unguarded ? 0 : kGuardBytes) + static_cast<size_t>(slot.geometry.lead_bytes);
  const size_t used = front + static_cast<size_t>(slot.geometry.slab_bytes);
  const size_t bytes = unguarded ? used : aligned(used) + (has_fence(slot) ? 0 : kGuardBytes);
  for (Index slab = 0; slab < slot.geometry.slabs; ++slab) {
    slot.pieces.push_back({nullptr, image_bytes_, bytes, front});
    image_bytes_ += aligned(bytes);
  }
}

// Each piece ends where its pages end, and unmapped addresses follow.
void Stage::allocate_alone(Slot& slot) {
  Device& device = memory_.device();
  const size_t bytes = slot.pieces.front().bytes;
  if (memory_.exact_ && slot.geometry.slabs == 1) {
    slot.pieces.front().address = own_blocks_.emplace_back(device.allocate(bytes)).get();
    return;
  }
  const auto pitch =
      static_cast<size_t>(slot.geometry.stride[slot.geometry.slab_axis] * element_bytes(slot.spec.type));
  const size_t pages = aligned(bytes, kPageBytes);
  std::vector<Extent> extents;
  extents.reserve(slot.pieces.size());
  for (size_t slab = 0; slab < slot.pieces.size(); ++slab) extents.push_back({slab * pitch, pages});
  const Block& block =
      own_blocks_.emplace_back(device.allocate_sparse(extents.back().offset + pages + kPageBytes, extents));
  for (size_t slab = 0; slab < slot.pieces.size(); ++slab)
    slot.pieces[slab].address = block.get() + slab * pitch + pages - bytes;
}

std::byte* Stage::grown(StageMemory::Pool& pool, size_t bytes, bool staging) {
  constexpr size_t kUsual = size_t{16} << 20;
  // One oversized case must not hold on to its memory for the rest of the run.
  if (bytes > pool.bytes || pool.bytes > 16 * std::max(bytes, kUsual)) {
    pool = {};
    const size_t size = bytes > 16 * kUsual ? bytes : std::bit_ceil(std::max(bytes, kUsual));
    if (staging && size > kMostPinnedBytes) {
      pool = {Block(static_cast<std::byte*>(allocate_zeroed(size, 1)), std::free), size};
      // Else a copy from the device would take every page fault in one thread.
      fill_with_guards(pool.block.get(), size);
    } else {
      pool = {staging ? memory_.device().allocate_staging(size) : memory_.device().allocate(size), size};
    }
  }
  return pool.block.get();
}

void Stage::lay_out(bool zero_outputs) {
  // Pooled tensors lie on the device as in the image, so that one copy moves them all.
  const auto alone =
      std::partition(slots_.begin(), slots_.end(), [&](const Slot& slot) { return shares_pool(slot); });
  std::for_each(slots_.begin(), alone, [&](Slot& slot) { plan_pieces(slot); });
  if (image_bytes_ > 0) transfers_.push_back({grown(memory_.tensors_, image_bytes_, false), 0, image_bytes_});
  std::for_each(slots_.begin(), alone,
                [&](Slot& slot) { slot.pieces[0].address = transfers_[0].address + slot.pieces[0].image; });
  std::for_each(alone, slots_.end(), [&](Slot& slot) {
    plan_pieces(slot);
    allocate_alone(slot);
    transfers_.insert(transfers_.end(), slot.pieces.begin(), slot.pieces.end());
  });
  workspace_.image = image_bytes_;  // of the guard band after it
  image_bytes_ += kGuardBytes;

  before_ = grown(memory_.before_, image_bytes_, true);
  after_ = grown(memory_.after_, image_bytes_, true);
  fill_with_guards(before_, image_bytes_);
  for (const Slot& slot : slots_) {
    const bool cleared = memory_.cleared_ == slot.spec.name;
    for (const Piece& piece : slot.pieces) std::memset(before_ + piece.image, 0, cleared ? piece.bytes : 0);
    write_image(slot, zero_outputs || cleared);
    attncheck_tensor& tensor = *slot.tensor;
    tensor = {slot.pieces[0].address + slot.pieces[0].first_element, bit_of(slot.spec.type), 0, {}, {}};
    for (size_t axis = 0; axis < slot.spec.dims.size(); ++axis) {
      if (slot.spec.dims[axis] == Dim::kNone) continue;
      tensor.shape[tensor.rank] = slot.spec.shape[axis];
      tensor.stride[tensor.rank++] = slot.geometry.stride[axis];
    }
  }
}

size_t Stage::row_in_image(const Slot& slot, Index b, Index h, Index i) {
  Shape at{b, h, i, 0};
  const Index slab = slot.geometry.slabs > 1 ? std::exchange(at[slot.geometry.slab_axis], 0) : 0;
  const Shape& stride = slot.geometry.stride;
  const Index offset =
      (at[0] * stride[0] + at[1] * stride[1] + at[2] * stride[2]) * element_bytes(slot.spec.type);
  return slot.pieces[slab].image + slot.pieces[slab].first_element + static_cast<size_t>(offset);
}

void Stage::write_image(const Slot& slot, bool zero_outputs) {
  const Index columns = slot.spec.shape[3];
  const Index size = element_bytes(slot.spec.type);
  const Index stride = slot.geometry.stride[3];
  const DType type = slot.spec.type;
  const std::vector blank(slot.writable ? static_cast<size_t>(columns * size) : 0,
                          std::byte(zero_outputs ? 0 : kPoisonByte));
  // The rows of a broadcast axis are one and the same.
  const Shape& shape = slot.spec.shape;
  Shape distinct = shape;
  for (int axis = 0; axis < 3; ++axis) distinct[axis] = slot.geometry.stride[axis] == 0 ? 1 : shape[axis];
  parallel_rows(distinct, [&](Index b, Index h, Index i) {
    const Index first = ((b * shape[1] + h) * shape[2] + i) * columns;
    std::byte* const row = before_ + row_in_image(slot, b, h, i);
    if (slot.writable) {
      copy_row(row, stride, blank.data(), 1, columns, size);
    } else if (format_of(type).is_real()) {
      encode(type, {static_cast<const float*>(slot.values) + first, static_cast<size_t>(columns)}, row,
             stride);
    } else {
      copy_row(row, stride, static_cast<const std::byte*>(slot.values) + first * size, 1, columns, size);
    }
  });
}

void* Stage::allocate_workspace(size_t bytes) {
  std::erase_if(transfers_, [&](const Piece& piece) { return piece.image == workspace_.image; });
  workspace_.bytes = 0;
  if (bytes == 0) return nullptr;
  workspace_.bytes = aligned(bytes, 2);
  if (memory_.exact_) {
    workspace_.address = own_blocks_.emplace_back(memory_.device().allocate(workspace_.bytes)).get();
  } else {
    workspace_.address = grown(memory_.workspace_, workspace_.bytes + kGuardBytes, false);
    transfers_.push_back({workspace_.address + workspace_.bytes, workspace_.image, kGuardBytes});
  }
  return workspace_.address;
}

void Stage::upload() {
  for (const Piece& piece : transfers_)
    memory_.device().upload(piece.address, before_ + piece.image, piece.bytes);
}

void Stage::dirty_workspace() {
  const uint16_t pattern = memory_.cleared_ == "workspace" ? 0 : kGuardPattern;
  if (workspace_.bytes > 0) memory_.device().fill(workspace_.address, pattern, workspace_.bytes);
}

void Stage::download() {
  for (const Piece& piece : transfers_)
    memory_.device().download(after_ + piece.image, piece.address, piece.bytes);
}

Tensor<float> Stage::read(const attncheck_tensor& output) const {
  const auto slot = std::ranges::find(slots_, &output, &Slot::tensor);
  if (slot == slots_.end()) return {};
  Tensor<float> values(slot->spec.shape);
  parallel_rows(values.shape(), [&](Index b, Index h, Index i) {
    decode(slot->spec.type, after_ + row_in_image(*slot, b, h, i),
           {values.row(b, h, i), static_cast<size_t>(values.columns())}, slot->geometry.stride[3]);
  });
  return values;
}

std::string Stage::damage(std::span<const attncheck_tensor* const> still_writable) {
  // With the outputs' elements carried over, the two images must be equal.
  for (Slot& slot : slots_) {
    if (!slot.writable) continue;
    const Index stride = slot.geometry.stride[3];
    parallel_rows(slot.spec.shape, [&](Index b, Index h, Index i) {
      const size_t row = row_in_image(slot, b, h, i);
      copy_row(before_ + row, stride, after_ + row, stride, slot.spec.shape[3],
               element_bytes(slot.spec.type));
    });
    slot.writable = std::ranges::find(still_writable, slot.tensor) != still_writable.end();
  }
  for (const Piece& piece : transfers_) {
    const std::byte* const before = before_ + piece.image;
    if (same_bytes(before, after_ + piece.image, piece.bytes)) continue;
    return describe_change(static_cast<size_t>(
        std::mismatch(before, before + piece.bytes, after_ + piece.image).first - before_));
  }
  return {};
}

std::string Stage::describe_change(size_t image_offset) const {
  for (const Slot& slot : slots_) {
    const Index size = element_bytes(slot.spec.type);
    for (const Piece& piece : slot.pieces) {
      if (image_offset < piece.image || image_offset >= piece.image + piece.bytes) continue;
      const Index offset =
          static_cast<Index>(image_offset - piece.image) - static_cast<Index>(piece.first_element);
      if (offset < 0)
        return fmt::format("the kernel wrote {} elements before the start of {}", ceil_div(-offset, size),
                           slot.spec.name);
      if (offset >= slot.geometry.slab_bytes) {
        return fmt::format("the kernel wrote past the end of {}, from element {} after it", slot.spec.name,
                           (offset - slot.geometry.slab_bytes) / size);
      }
      uint16_t held = 0;
      std::memcpy(&held, before_ + image_offset / 2 * 2, sizeof held);
      if (held == kGuardPattern)
        return fmt::format("the kernel wrote into a gap between the elements of {}, at offset {}",
                           slot.spec.name, offset / size);
      return fmt::format("the kernel changed its input {}, at offset {}", slot.spec.name, offset / size);
    }
  }
  return "the kernel wrote past the end of its workspace";
}

}  // namespace attncheck
