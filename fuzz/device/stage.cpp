#include "fuzz/device/stage.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <utility>

#include "fuzz/case/declaration.hpp"
#include "reference/pages.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// Both are NaN in every type. They differ, so that a read of a guard band is not taken for a missing write.
constexpr uint16_t kGuardPattern = 0x7fd5;
constexpr int kPoisonByte = 0xff;

constexpr size_t kGuardBytes = 4096;
constexpr size_t kAlignment = 256;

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

void copy_bytes(std::byte* to, const std::byte* from, size_t bytes) {
  in_stretches(static_cast<Index>(bytes), 1, [=](Index first, Index end) {
    std::memcpy(to + first, from + first, static_cast<size_t>(end - first));
  });
}

void describe(attncheck_tensor& tensor, const TensorSpec& spec, std::byte* data, const Shape& shape,
              const Shape& stride) {
  tensor = {data, bit_of(spec.type), 0, {}, {}};
  for (size_t axis = 0; axis < spec.dims.size(); ++axis) {
    if (spec.dims[axis] == Dim::kNone) continue;
    tensor.shape[tensor.rank] = shape[axis];
    tensor.stride[tensor.rank++] = stride[axis];
  }
}

Shape whole_shape(const TensorSpec& spec) {
  Shape shape = spec.shape;
  if (!spec.pages.empty()) shape[0] = spec.pages.back() + 1;
  return shape;
}

}  // namespace

bool is_poison(float value) {
  constexpr uint32_t kSetInEveryType = 0xffff0000;
  return (std::bit_cast<uint32_t>(value) & kSetInEveryType) == kSetInEveryType;
}

void Stage::add(attncheck_tensor& tensor, const TensorSpec& spec, const void* values, Role role) {
  // As in the frameworks, an empty axis leaves the strides as a size of 1 would.
  Shape shape = spec.shape;
  std::ranges::replace(shape, 0, 1);
  Geometry geometry = geometry_of(shape, element_bytes(spec.type), spec.view, spec.layout, align_);
  if (element_count(spec.shape) == 0) geometry.slab_bytes = 0;
  slots_.push_back({&tensor, spec, values, role, geometry, role != Role::kInput});
}

const Stage::Slot& Stage::slot_of(const attncheck_tensor* tensor) const {
  return *std::ranges::find(slots_, tensor, &Slot::tensor);
}

// Where nothing can be left unmapped, a guard band takes the fence's place.
bool Stage::has_fence(const Slot& slot) const {
  return ends_at_fence(slot.spec.view) && memory_.device().can_leave_unmapped();
}

bool Stage::shares_pool(const Slot& slot) const {
  return !memory_.exact_ && slot.geometry.slabs == 1 && !has_fence(slot) && slot.spec.pages.empty();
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
    slot.pieces.front().address = own_blocks_.emplace_back(device.allocate(std::max<size_t>(bytes, 1))).get();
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

// The image holds the pages side by side. Each run of them is a transfer of its own.
void Stage::allocate_pages(Slot& slot) {
  const std::vector<Index>& pages = slot.spec.pages;
  const auto pitch = static_cast<size_t>(slot.geometry.stride[0] * element_bytes(slot.spec.type));
  const auto lead = static_cast<size_t>(slot.geometry.lead_bytes);
  const size_t bytes = aligned(lead + static_cast<size_t>(pages.back() + 1) * pitch, kPageBytes);
  std::vector<Extent> extents{{0, slot.spec.maps_all_pages ? bytes : kPageBytes}};
  for (const Index page : pages) {
    const size_t first = lead + static_cast<size_t>(page) * pitch;
    const size_t offset = first / kPageBytes * kPageBytes;
    if (offset > extents.back().offset + extents.back().bytes) extents.push_back({offset, 0});
    Extent& last = extents.back();
    last.bytes = std::max(last.bytes, aligned(first + pitch, kPageBytes) - last.offset);
  }
  std::byte* const start =
      own_blocks_.emplace_back(memory_.device().allocate_sparse(bytes + kPageBytes, extents)).get() + lead;
  Piece& whole = slot.pieces.front();
  whole.address = start - whole.first_element;
  for (size_t first = 0, end = 1; first < pages.size(); first = end++) {
    while (end < pages.size() && pages[end] == pages[end - 1] + 1) ++end;
    const size_t last_byte = std::min(end * pitch, static_cast<size_t>(slot.geometry.slab_bytes));
    transfers_.push_back({start + static_cast<size_t>(pages[first]) * pitch,
                          whole.image + whole.first_element + first * pitch, last_byte - first * pitch});
  }
}

std::byte* Stage::grown(StageMemory::Pool& pool, size_t bytes, Place place) {
  constexpr size_t kUsual = size_t{16} << 20;
  // One oversized case must not hold on to its memory for the rest of the run.
  if (bytes > pool.bytes || pool.bytes > 16 * std::max(bytes, kUsual) || place != pool.place) {
    pool = {};
    const size_t size = bytes > 16 * kUsual ? bytes : std::bit_ceil(std::max(bytes, kUsual));
    Device& device = memory_.device();
    pool = {place == Place::kDevice ? device.allocate(size)
            : place == Place::kPinned
                ? device.allocate_staging(size)
                : Block(static_cast<std::byte*>(allocate_elements(size, 1, false)), std::free),
            size, place};
  }
  return pool.block.get();
}

void Stage::lay_out(bool zero_outputs) {
  // Pooled tensors lie on the device as in the image, so that one copy moves them all.
  const auto alone =
      std::partition(slots_.begin(), slots_.end(), [&](const Slot& slot) { return shares_pool(slot); });
  std::for_each(slots_.begin(), alone, [&](Slot& slot) { plan_pieces(slot); });
  const size_t pooled_bytes = image_bytes_;
  std::for_each(alone, slots_.end(), [&](Slot& slot) {
    plan_pieces(slot);
    if (!slot.spec.pages.empty()) return allocate_pages(slot);
    allocate_alone(slot);
    transfers_.insert(transfers_.end(), slot.pieces.begin(), slot.pieces.end());
  });
  workspace_.image = image_bytes_;  // of the guard band after it
  image_bytes_ += kGuardBytes;

  const bool is_vast = image_bytes_ > memory_.most_pinned_bytes_;
  before_ = grown(memory_.before_, image_bytes_, is_vast ? Place::kPageable : Place::kPinned);
  // On the host they are the second image, which saves copying them back.
  const bool is_host = memory_.device().is_host();
  by_tensor_ = !is_host && is_vast;
  size_t largest = 0;
  for (const Slot& slot : slots_) largest = std::max(largest, image_end(slot) - slot.pieces[0].image);
  after_ =
      grown(memory_.after_, by_tensor_ ? largest : image_bytes_, is_host ? Place::kDevice : Place::kPinned);
  if (pooled_bytes > 0) {
    std::byte* const pool = is_host ? after_ : grown(memory_.tensors_, pooled_bytes, Place::kDevice);
    if (!by_tensor_) transfers_.insert(transfers_.begin(), {pool, 0, pooled_bytes});
    std::for_each(slots_.begin(), alone, [&](Slot& slot) {
      slot.pieces[0].address = pool + slot.pieces[0].image;
      if (by_tensor_) transfers_.push_back(slot.pieces[0]);
    });
  }
  write_images(zero_outputs);
  for (const Slot& slot : slots_) {
    describe(*slot.tensor, slot.spec, slot.pieces[0].address + slot.pieces[0].first_element,
             whole_shape(slot.spec), slot.geometry.stride);
  }
  for (const Alias& alias : aliases_) {
    const Slot& whole = slot_of(alias.whole);
    Shape stride = whole.geometry.stride;
    const Index offset = std::inner_product(stride.begin(), stride.end(), alias.origin.begin(), Index{0});
    stride[0] *= alias.step;
    describe(*alias.tensor, alias.spec,
             static_cast<std::byte*>(alias.whole->data) + offset * element_bytes(alias.spec.type),
             whole_shape(alias.spec), stride);
  }
}

void Stage::write_images(bool zero_outputs) {
  size_t filled = 0;
  for (const Slot& slot : slots_) {
    // The pattern has two bytes, and the elements may start or end between them.
    const Extent solid = solid_part(slot);
    if (solid.bytes < kGuardBytes) continue;
    fill_with_guards(before_ + filled, aligned(solid.offset, 2) - filled);
    filled = (solid.offset + solid.bytes) / 2 * 2;
  }
  fill_with_guards(before_ + filled, image_bytes_ - filled);
  for (const Slot& slot : slots_) {
    const bool cleared =
        !memory_.cleared_.empty() &&
        (" " + memory_.cleared_ + " ").find(" " + std::string(slot.spec.name) + " ") != std::string::npos;
    for (const Piece& piece : slot.pieces) std::memset(before_ + piece.image, 0, cleared ? piece.bytes : 0);
    write_image(slot, zero_outputs || cleared);
  }
}

void Stage::take_values(const Stage& other, bool zero_outputs) {
  for (Slot& slot : slots_) {
    const auto twin = std::ranges::find(other.slots_, std::string_view(slot.spec.name),
                                        [](const Slot& named) { return named.spec.name; });
    if (twin == other.slots_.end() || twin->spec.shape != slot.spec.shape)
      throw std::logic_error(fmt::format("{} changed its shape between two calls", slot.spec.name));
    slot.values = twin->values;
    slot.writable = slot.role != Role::kInput;
  }
  write_images(zero_outputs);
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
  const std::vector blank(slot.role == Role::kOutput ? static_cast<size_t>(columns * size) : 0,
                          std::byte(zero_outputs ? 0 : kPoisonByte));
  if (const Extent solid = solid_part(slot); solid.bytes > 0 && slot.role == Role::kOutput) {
    return parallel_parts(std::span(before_ + solid.offset, solid.bytes),
                          [&](std::span<std::byte> part) { std::ranges::fill(part, blank[0]); });
  }
  // The rows of a broadcast axis are one and the same.
  const Shape& shape = slot.spec.shape;
  Shape distinct = shape;
  for (int axis = 0; axis < 3; ++axis)
    distinct[axis] = slot.geometry.stride[axis] == 0 ? std::min<Index>(1, shape[axis]) : shape[axis];
  parallel_rows(distinct, [&](Index b, Index h, Index i) {
    const Index first = ((b * shape[1] + h) * shape[2] + i) * columns;
    std::byte* const row = before_ + row_in_image(slot, b, h, i);
    if (slot.role == Role::kOutput) {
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
    workspace_.address = grown(memory_.workspace_, workspace_.bytes + kGuardBytes, Place::kDevice);
    transfers_.push_back({workspace_.address + workspace_.bytes, workspace_.image, kGuardBytes});
  }
  return workspace_.address;
}

void Stage::upload() {
  if (!by_tensor_) return transfer(0, image_bytes_, before_, true);
  for (const Slot& slot : slots_) {
    const size_t first = slot.pieces[0].image;
    copy_bytes(after_, before_ + first, image_end(slot) - first);
    transfer(first, image_end(slot), after_, true);
    wait();
  }
}

void Stage::wait() {
  if (const std::optional<DeviceFault> fault = memory_.device().finish())
    throw std::runtime_error(fault->text);
}

void Stage::dirty_workspace() {
  const uint16_t pattern = memory_.cleared_ == "workspace" ? 0 : kGuardPattern;
  if (workspace_.bytes > 0) memory_.device().fill(workspace_.address, pattern, workspace_.bytes);
}

// The last tensor has the workspace's guard band too.
size_t Stage::image_end(const Slot& slot) const {
  return &slot == &slots_.back() ? image_bytes_ : (&slot + 1)->pieces[0].image;
}

// `host` holds that stretch of the image.
void Stage::transfer(size_t first, size_t end, std::byte* host, bool to_device) {
  for (const Piece& piece : transfers_) {
    if (piece.image < first || piece.image >= end) continue;
    std::byte* const own = host + (piece.image - first);
    to_device ? memory_.device().upload(piece.address, own, piece.bytes)
              : memory_.device().download(own, piece.address, piece.bytes);
  }
}

void Stage::download() {
  if (!by_tensor_) transfer(0, image_bytes_, after_, false);
}

Tensor<float> Stage::read(const attncheck_tensor& output, bool sparse) const {
  const auto alias = std::ranges::find(aliases_, &output, &Alias::tensor);
  const auto slot =
      std::ranges::find(slots_, alias == aliases_.end() ? &output : alias->whole, &Slot::tensor);
  if (slot == slots_.end()) return {};
  const Alias part = alias == aliases_.end() ? Alias{nullptr, slot->spec, nullptr, {}, 1} : *alias;
  const Index stride = slot->geometry.stride[3];
  const std::byte* const image = before_ + part.origin[3] * stride * element_bytes(slot->spec.type);
  const Shape& shape = part.spec.shape;
  const bool skips_zeros = sparse && by_tensor_;
  Tensor<float> values = skips_zeros ? mostly_zeros(shape) : Tensor<float>(shape, Unset{});
  in_stretches(shape[0] * shape[1] * shape[2], shape[3], [&](Index first, Index end) {
    const auto columns = static_cast<size_t>(shape[3]);
    std::vector<float> row(skips_zeros ? columns : 0);
    for_rows(shape, first, end, [&](Index b, Index h, Index i) {
      float* const place = values.row(b, h, i);
      decode(
          slot->spec.type,
          image + row_in_image(*slot, part.origin[0] + b * part.step, part.origin[1] + h, part.origin[2] + i),
          {skips_zeros ? row.data() : place, columns}, stride);
      if (skips_zeros && std::memcmp(place, row.data(), columns * sizeof(float)) != 0)
        std::ranges::copy(row, place);
    });
  });
  return values;
}

void Stage::keep_only(std::span<const attncheck_tensor* const> outputs) {
  if (!by_tensor_) return;
  memory_.after_ = {};
  after_ = nullptr;
  for (const Slot& slot : slots_) {
    if (slot.role != Role::kInOut && std::ranges::count(outputs, slot.tensor) == 0)
      discard_pages(before_ + slot.pieces[0].image, image_end(slot) - slot.pieces[0].image);
  }
}

// Where its elements lie in the image, if they have no gaps between them. Otherwise nowhere.
Extent Stage::solid_part(const Slot& slot) {
  const bool is_solid =
      slot.geometry.slabs == 1 &&
      slot.geometry.slab_bytes == element_count(slot.spec.shape) * element_bytes(slot.spec.type);
  return {row_in_image(slot, 0, 0, 0), is_solid ? static_cast<size_t>(slot.geometry.slab_bytes) : 0};
}

// With the outputs' elements carried over, the two images of that stretch must be equal.
std::string Stage::take_back(std::span<Slot> slots, size_t first, size_t end) {
  std::vector<Extent> copied;  // in their order, and in no need of comparing
  for (const Slot& slot : slots) {
    if (!slot.writable) continue;
    if (const Extent solid = solid_part(slot); solid.bytes > 0) {
      copy_bytes(before_ + solid.offset, after_ + (solid.offset - first), solid.bytes);
      copied.push_back(solid);
      continue;
    }
    const Index stride = slot.geometry.stride[3], size = element_bytes(slot.spec.type);
    parallel_rows(slot.spec.shape, [&](Index b, Index h, Index i) {
      const size_t row = row_in_image(slot, b, h, i);
      copy_row(before_ + row, stride, after_ + (row - first), stride, slot.spec.shape[3], size);
    });
  }
  copied.push_back({end, 0});
  for (const Piece& piece : transfers_) {
    if (piece.image < first || piece.image >= end) continue;
    size_t from = piece.image;
    for (const Extent& skipped : copied) {
      const size_t to = std::min(skipped.offset, piece.image + piece.bytes);
      const std::byte *const before = before_ + from, *const after = after_ + (from - first);
      if (to > from && !same_bytes(before, after, to - from))
        return describe_change(
            static_cast<size_t>(std::mismatch(before, before + (to - from), after).first - before_));
      from = std::clamp(skipped.offset + skipped.bytes, from, piece.image + piece.bytes);
    }
  }
  return {};
}

std::string Stage::damage(std::span<const attncheck_tensor* const> still_writable) {
  std::string found = by_tensor_ ? "" : take_back(slots_, 0, image_bytes_);
  for (Slot& slot : slots_) {
    if (by_tensor_ && found.empty()) {
      transfer(slot.pieces[0].image, image_end(slot), after_, false);
      wait();
      found = take_back({&slot, 1}, slot.pieces[0].image, image_end(slot));
    }
    slot.writable = slot.writable && std::ranges::count(still_writable, slot.tensor) > 0;
  }
  return found;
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
