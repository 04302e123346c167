#include "fuzz/process/process.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <csignal>
#include <cstring>
#include <system_error>
#include <utility>

#include "fuzz/protocol/errors.hpp"

namespace attncheck {
namespace {

constexpr int kMomentMilliseconds = 20;
// Enough for a long stack trace and the message before it.
constexpr size_t kKeptOutput = 1 << 16;

// Enough for the most workers, their spares and a kernel's own files.
constexpr rlim_t kDescriptorsWanted = 8192;

// The usual limit of 1,024 is only a soft one.
rlim_t raised_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kDescriptorsWanted));
  setrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

[[noreturn]] void throw_system_error(int code) {
  if (code == EMFILE)
    throw Unavailable("cannot start a worker: too many open files. Raise `ulimit -n`, or lower --jobs");
  throw std::system_error(code, std::generic_category(), "cannot start a worker");
}

int spawn(pid_t& id, const std::vector<std::string>& command, int channel, int output) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
  posix_spawn_file_actions_adddup2(&files, channel, kChannelDescriptor);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  // In a group of its own, Ctrl-C does not reach it, and one signal ends all its children.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(),
                         [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  const int error = posix_spawnp(&id, arguments[0], &files, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

}  // namespace

Process::Process(const std::vector<std::string>& command, const Starter& starter) {
  static const rlim_t descriptors = raised_descriptor_limit();
  if (descriptors <= kChannelDescriptor) {
    throw Unavailable(
        fmt::format("cannot start a worker: `ulimit -n` allows {} open files. Raise it to {} or more",
                    descriptors, std::bit_ceil(unsigned{kChannelDescriptor})));
  }
  std::array<int, 2> channel{-1, -1};
  std::array<int, 2> output{-1, -1};
  try {
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel.data()) != 0 ||
        pipe2(output.data(), O_CLOEXEC) != 0)
      throw_system_error(errno);
    if (starter) id_ = starter(channel[1], output[1]).value_or(-1);
    if (const int error = id_ < 0 ? spawn(id_, command, channel[1], output[1]) : 0) throw_system_error(error);
  } catch (...) {
    for (const int descriptor : {channel[0], channel[1], output[0], output[1]}) close(descriptor);
    throw;
  }
  close(channel[1]);
  close(output[1]);
  channel_ = channel[0];
  output_ = output[0];
  fcntl(output_, F_SETFL, O_NONBLOCK);
}

bool Process::send_descriptors(const std::array<int, 2>& descriptors) const {
  char letter = 0;
  iovec body{&letter, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof descriptors)> control{};
  msghdr message{};
  message.msg_iov = &body;
  message.msg_iovlen = 1;
  message.msg_control = control.data();
  message.msg_controllen = control.size();
  cmsghdr* const header = CMSG_FIRSTHDR(&message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof descriptors);
  std::memcpy(CMSG_DATA(header), descriptors.data(), sizeof descriptors);
  return sendmsg(channel_, &message, MSG_NOSIGNAL) == 1;
}

bool Process::read_output() {
  std::array<char, 1 << 16> chunk;
  const ssize_t count = read(output_, chunk.data(), chunk.size());
  if (count == 0) output_open_ = false;
  if (count <= 0) return false;
  printed_.append(chunk.data(), static_cast<size_t>(count));
  if (printed_.size() > kKeptOutput) printed_.erase(0, printed_.size() - kKeptOutput);
  return true;
}

std::optional<std::string> Process::poll_line() {
  if (std::optional<std::string> line = reader_.next_line()) return line;
  std::array<pollfd, 2> watched{{{channel_, POLLIN, 0}, {output_open_ ? output_ : -1, POLLIN, 0}}};
  const int ready = poll(watched.data(), watched.size(), kMomentMilliseconds);
  if (watched[1].revents != 0) read_output();
  if (watched[0].revents != 0) ended_ = !reader_.read_from(channel_);
  if (ready == 0) {
    // A child that the kernel forked keeps the channel open after the worker has died.
    siginfo_t state{};
    ended_ =
        waitid(P_PID, static_cast<id_t>(id_), &state, WEXITED | WNOHANG | WNOWAIT) == 0 && state.si_pid != 0;
  }
  return reader_.next_line();
}

int Process::end() {
  if (id_ < 0) return status_;
  kill(-id_, SIGKILL);
  kill(id_, SIGKILL);
  while (waitpid(id_, &status_, 0) < 0 && errno == EINTR) {
  }
  // What it had started may have become ours.
  while (waitpid(-id_, nullptr, 0) > 0) {
  }
  id_ = -1;
  read_output();
  close(channel_);
  close(output_);
  return status_;
}

std::string Process::take_output() { return std::exchange(printed_, {}); }

}  // namespace attncheck
