// What a campaign and its worker say to each other: one JSON object a line.
#pragma once

#include "fuzz/case/declaration.hpp"
#include "fuzz/protocol/gpu_room.hpp"
#include "fuzz/protocol/request.hpp"
#include "fuzz/protocol/verdict.hpp"

namespace attncheck {

// The argument that makes the executable a worker.
constexpr const char* kWorkerArgument = "--internal-worker";

// A worker finds its channel here, far from the descriptors that a kernel might write to.
constexpr int kChannelDescriptor = 203;

struct Setup {
  KernelAddress kernel;
  bool exact_allocations = false;
  std::string visible_gpus{};  // as CUDA_VISIBLE_DEVICES, unless it is to stay as it is
};

struct Request {
  Case subject;
  CheckOptions options{};
};

struct Reply {
  enum class Kind : uint8_t { kReady, kInKernel, kVerdict, kBadInput, kUnavailable, kHarnessError };

  Kind kind = Kind::kHarnessError;
  std::string text{};  // the device's name, the pass that starts ("" as it ends), or the error
  Declaration declaration{};
  Verdict verdict{};
  std::vector<std::string> notes{};  // on the error
  bool spoiled = false;              // the worker must not get another case
  bool may_compile = false;          // in the pass that starts
  GpuRoom room{};
};

std::string encode_line(const Setup& setup);
std::string encode_line(const Request& request);
std::string encode_line(const Reply& reply);
Setup decode_setup(std::string_view line);
Request decode_request(std::string_view line);
Reply decode_reply(std::string_view line);

// Returns false if the other end has gone.
bool send_line(int descriptor, std::string_view line);

// Gathers a descriptor's bytes into lines.
class LineReader {
 public:
  // One read. Returns false at the end of the stream.
  bool read_from(int descriptor);
  std::optional<std::string> next_line();

 private:
  std::string pending_;
};

}  // namespace attncheck
