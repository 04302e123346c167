// Views, guard bands and poison, with the test in the kernel's place.
#include "fuzz/device/stage.hpp"

#include <set>

#include "fuzz/case/draws.hpp"
#include "fuzz/device/sparse_cache.hpp"
#include "fuzz/tests/support.hpp"

namespace attncheck::testing {
namespace {

constexpr Shape kShape{2, 3, 4, 5};

float& element(const attncheck_tensor& tensor, Index b, Index h, Index i, Index c) {
  return static_cast<float*>(
      tensor.data)[b * tensor.stride[0] + h * tensor.stride[1] + i * tensor.stride[2] + c * tensor.stride[3]];
}

// The host's memory, which a stage must copy to and from as it does a GPU's.
class Apart : public Device {
 public:
  std::string name() const override { return {}; }
  void* stream() const override { return nullptr; }
  Block allocate(size_t bytes) override { return host_->allocate(bytes); }
  Block allocate_sparse(size_t bytes, std::span<const Extent> extents) override {
    return host_->allocate_sparse(bytes, extents);
  }
  Block allocate_staging(size_t bytes) override { return allocate(bytes); }
  void upload(std::byte* to, const std::byte* from, size_t bytes) override { host_->upload(to, from, bytes); }
  void download(std::byte* to, const std::byte* from, size_t bytes) override { upload(to, from, bytes); }
  void fill(std::byte* to, uint16_t pattern, size_t bytes) override { host_->fill(to, pattern, bytes); }
  void delay() override {}
  void start_stopwatch() override {}
  void stop_stopwatch() override {}
  double stopwatch_seconds() const override { return 0; }
  std::optional<DeviceFault> finish() override { return std::nullopt; }

 private:
  std::unique_ptr<Device> host_ = open_host();
};

struct Staged {
  explicit Staged(View view, bool exact = false, bool by_tensor = false)
      : memory(by_tensor ? StageMemory(std::make_unique<Apart>(), exact, 0)
                         : StageMemory(open_host(), exact)) {
    stage.input(in, {"x", kShape, DType::kFp32, view}, values.values().data());
    stage.output(out, {"out", kShape, DType::kFp32, view});
    stage.lay_out(false);
    workspace = static_cast<float*>(stage.allocate_workspace(40));
    stage.upload();
    stage.dirty_workspace();
  }

  std::string damage() {
    stage.download();
    return stage.damage();
  }

  Tensor<float> values = normal_tensor(kShape, Draw(0, Stream::kX));
  StageMemory memory;
  Stage stage{memory, 4};
  attncheck_tensor in{}, out{};
  float* workspace;
};

TEST(Stage, ACopyThroughAnyViewComesBackWhole) {
  for (const View view : {View::kDense, View::kFenced, View::kOffset, View::kTransposed, View::kPadded,
                          View::kPacked, View::kFar, View::kSpaced, View::kChannelMajor}) {
    for (const auto& [exact, by_tensor] :
         {std::pair(false, false), {true, false}, {false, true}, {true, true}}) {
      Staged staged(view, exact, by_tensor);
      for_each_row(kShape, [&](Index b, Index h, Index i) {
        for (Index c = 0; c < kShape[3]; ++c)
          element(staged.out, b, h, i, c) = element(staged.in, b, h, i, c);
      });
      EXPECT_EQ(staged.damage(), "");
      staged.stage.keep_only(std::array<const attncheck_tensor*, 1>{&staged.out});
      for (const bool sparse : {false, true})
        EXPECT_TRUE(staged.stage.read(staged.out, sparse) == staged.values) << static_cast<int>(view);
    }
  }
}

TEST(Stage, ATensorAtATimeShowsTheSameDamage) {
  const std::vector<std::function<void(Staged&)>> harms{
      [](Staged& staged) { element(staged.in, 1, 2, 3, 4) = 9; },
      [](Staged& staged) { element(staged.in, 0, 0, 0, -1) = 9; },
      [](Staged& staged) { element(staged.out, 1, 2, 3, 5) = 9; },
      [](Staged& staged) { staged.workspace[10] = 9; },
      [](Staged& staged) {
        staged.damage();  // as after the pass that writes it
        element(staged.out, 0, 1, 0, 0) = 9;
      }};
  for (const View view : {View::kDense, View::kPadded, View::kFar}) {
    for (const auto& harm : harms) {
      Staged whole(view), by_tensor(view, false, true);
      harm(whole);
      harm(by_tensor);
      const std::string found = whole.damage();
      EXPECT_NE(found, "");
      EXPECT_EQ(by_tensor.damage(), found);
    }
  }
}

TEST(Stage, ReleasedMemoryServesTheNextStage) {
  const Tensor<float> values = normal_tensor(kShape, Draw(0, Stream::kX));
  StageMemory memory(open_host(), false);
  for (int round = 0; round < 2; ++round) {
    {
      Stage stage(memory, 4);
      attncheck_tensor in{};
      stage.input(in, {"x", kShape, DType::kFp32}, values.values().data());
      stage.lay_out(false);
      stage.upload();
      stage.download();
      EXPECT_EQ(stage.damage(), "");
      EXPECT_TRUE(stage.read(in) == values);
    }
    memory.release();
  }
}

TEST(Stage, ViewsHaveTheirStridesAndAlignment) {
  const auto address = [](const Staged& staged) { return reinterpret_cast<uintptr_t>(staged.in.data); };
  EXPECT_EQ(address(Staged(View::kDense)) % 256, 0);
  EXPECT_EQ(address(Staged(View::kFenced)) % 256, 0);
  EXPECT_EQ(address(Staged(View::kOffset)) % 256, 4);
  EXPECT_GT(Staged(View::kFar).in.stride[0], Index{1} << 32);
  EXPECT_EQ(geometry_of(kShape, 2, View::kDense, Layout::kBshd, 16).stride, (Shape{60, 5, 15, 1}));
  EXPECT_EQ(geometry_of(kShape, 2, View::kSliced, Layout::kBhsd, 16).stride, (Shape{100, 25, 5, 1}));
  EXPECT_EQ(geometry_of(kShape, 2, View::kPadded, Layout::kBhsd, 16).stride, (Shape{192, 64, 16, 1}));
  EXPECT_EQ(geometry_of(kShape, 2, View::kBroadcastHeads, Layout::kBhsd, 16).stride, (Shape{20, 0, 5, 1}));
}

TEST(Stage, OutputsStartPoisonedAndAllElseIsAnotherNan) {
  Staged staged(View::kPadded);
  for (const float outside :
       {element(staged.in, 0, 0, 0, -1), element(staged.in, 0, 0, 0, 5), staged.workspace[9]}) {
    EXPECT_TRUE(std::isnan(outside) && !is_poison(outside));
  }
  EXPECT_EQ(staged.damage(), "");
  EXPECT_TRUE(std::ranges::all_of(staged.stage.read(staged.out).values(), is_poison));
}

TEST(Stage, NamesEachKindOfStrayWrite) {
  const std::vector<std::pair<std::function<float&(Staged&)>, std::string>> writes{
      {[](Staged& s) -> float& { return element(s.out, 0, 0, 0, -2); }, "2 elements before the start of out"},
      {[](Staged& s) -> float& { return element(s.out, 1, 2, 3, 5); }, "past the end of out"},
      {[](Staged& s) -> float& { return element(s.out, 0, 0, 0, 5); }, "a gap between the elements of out"},
      {[](Staged& s) -> float& { return element(s.in, 0, 0, 0, 1); }, "changed its input x"},
      {[](Staged& s) -> float& { return s.workspace[10]; }, "past the end of its workspace"}};
  for (const auto& [target, complaint] : writes) {
    Staged staged(View::kPadded);
    target(staged) = 0;
    EXPECT_TRUE(mentions(staged.damage(), complaint));
  }
}

TEST(Stage, AFinishedOutputMustNotChangeAgain) {
  Staged staged(View::kDense);
  element(staged.out, 0, 0, 0, 0) = 1;
  EXPECT_EQ(staged.damage(), "");
  element(staged.out, 0, 0, 0, 0) = 2;
  EXPECT_TRUE(mentions(staged.damage(), "changed its input out"));
}

TEST(StageDeathTest, AReadPastAFencedTensorFaults) {
  const Staged staged(View::kFenced);
  EXPECT_DEATH(std::printf("%f", element(staged.in, 2, 0, 0, 64)), "");
}

TEST(SparseCache, ReusesOnlyAnIdleBlockOfTheSameLayoutWithinItsLimit) {
  const std::unique_ptr<Device> host = open_host();
  SparseCache cache(2 * kPageBytes);
  int allocations = 0;
  const auto get = [&](size_t first_page) {
    return cache.get(8 * kPageBytes, std::array{Extent{first_page * kPageBytes, kPageBytes}},
                     [&](size_t bytes, auto extents) {
                       ++allocations;
                       return host->allocate_sparse(bytes, extents);
                     });
  };
  const Block held = get(0);
  const std::byte* const second = get(0).get();
  EXPECT_NE(second, held.get());
  EXPECT_EQ(get(0).get(), second);
  EXPECT_EQ(allocations, 2);
  get(1);
  get(2);
  get(0);
  EXPECT_EQ(allocations, 5);
  *held = std::byte{1};  // it has left the cache, but is still mapped
}

}  // namespace
}  // namespace attncheck::testing
