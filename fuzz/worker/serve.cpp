#include "fuzz/worker/serve.hpp"

#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "fuzz/machine/memory.hpp"
#include "fuzz/protocol/errors.hpp"
#include "fuzz/protocol/messages.hpp"
#include "fuzz/runner/allocations.hpp"
#include "reference/bad_input.hpp"

namespace attncheck {
namespace {

constexpr double kLittleBytes = 256e6, kMuchBytes = 1.5e9;
// Buffers and the heap grow to fit the largest case so far, so a long run would creep upwards.
constexpr Index kCasesBetweenReleases = 4096;

// Such a worker is replaced, so that a kernel's leak cannot exhaust the machine.
bool has_grown_too_much(double growth) {
  // Reading what is available takes as long as a small case, so that waits for further growth.
  static double harmless = kLittleBytes;
  if (growth <= harmless) return false;
  harmless = std::min(kMuchBytes, growth + kLittleBytes / 8);
  return growth > kMuchBytes || growth > memory_available();
}

// Without destructors: the kernel's may crash or hang.
[[noreturn]] void leave() { _exit(0); }

void reply(const Reply& message) {
  if (!send_line(kChannelDescriptor, encode_line(message))) leave();
}

std::string next_line(LineReader& reader) {
  for (;;) {
    if (std::optional<std::string> line = reader.next_line()) return *line;
    if (!reader.read_from(kChannelDescriptor)) leave();
  }
}

// A campaign that was killed cannot stop a hanging kernel, so the worker watches for its end.
void end_with_the_campaign() {
  pollfd channel{kChannelDescriptor, 0, 0};
  while (poll(&channel, 1, -1) <= 0) {
  }
  if (getpgrp() == getpid()) kill(0, SIGKILL);  // with whatever the kernel started
  leave();
}

}  // namespace

void prepare_process() {
  fcntl(kChannelDescriptor, F_SETFD, FD_CLOEXEC);
  std::thread(end_with_the_campaign).detach();
  // Shrinking a crash would dump hundreds of cores. Where they are piped to a handler, Linux ignores every
  // limit but 1, which a hard limit of 0 forbids. Unlike the limit, the flag also keeps debuggers out.
  const rlimit no_core{1, 1};
  if (setrlimit(RLIMIT_CORE, &no_core) != 0) prctl(PR_SET_DUMPABLE, 0);
  // What a kernel printed before it crashed belongs in the finding.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  // Every case frees what the next one needs. Returning it to the system would cost a fault for each page.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
}

void serve(const Loader& load, const Checker& check) {
  prepare_process();
  try {
    LineReader reader;
    const Setup setup = decode_setup(next_line(reader));
    if (!setup.visible_gpus.empty()) setenv("CUDA_VISIBLE_DEVICES", setup.visible_gpus.c_str(), 1);
    const auto observer = [](std::string_view pass, bool may_compile) {
      reply({.kind = Reply::Kind::kInKernel, .text = std::string(pass), .may_compile = may_compile});
    };
    Runner runner(setup.kernel, setup.exact_allocations, observer, load);
    reply({.kind = Reply::Kind::kReady,
           .text = runner.device().name(),
           .declaration = runner.declaration(),
           .room = runner.room()});
    const double memory_at_start = memory_resident();
    for (Index judged = 0;;) {
      const Request request = decode_request(next_line(reader));
      runner.redeclare(request.options.redeclared);
      if (request.options.task == Task::kJudge && ++judged % kCasesBetweenReleases == 0) {
        runner.release_memory();
        malloc_trim(0);
      }
      const Verdict verdict =
          unless_starved(check(runner, request.subject, request.options), request.subject, runner.device());
      // What bench keeps is needed for the next request.
      if (request.options.task == Task::kJudge && has_grown_too_much(memory_resident() - memory_at_start))
        runner.spoil();
      reply({.kind = Reply::Kind::kVerdict, .verdict = verdict, .spoiled = runner.spoiled()});
    }
  } catch (const BadInput& error) {
    reply({Reply::Kind::kBadInput, error.what()});
  } catch (const Unavailable& error) {
    reply({.kind = Reply::Kind::kUnavailable, .text = error.what(), .notes = error.notes});
  } catch (const std::exception& error) {
    reply({Reply::Kind::kHarnessError, error.what()});
  }
  leave();
}

}  // namespace attncheck
