#include "fuzz/worker/process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <system_error>
#include <utility>

namespace attncheck {
namespace {

constexpr int kMomentMilliseconds = 20;
constexpr size_t kKeptOutput = 600;

[[noreturn]] void throw_system_error(int code) {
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

Process::Process(const std::vector<std::string>& command) {
  std::array<int, 2> channel{-1, -1};
  std::array<int, 2> output{-1, -1};
  const bool opened = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel.data()) == 0 &&
                      pipe2(output.data(), O_CLOEXEC) == 0;
  const int error = opened ? spawn(id_, command, channel[1], output[1]) : errno;
  close(channel[1]);
  close(output[1]);
  channel_ = channel[0];
  output_ = output[0];
  if (error != 0) {
    close(channel_);
    close(output_);
    throw_system_error(error);
  }
  fcntl(output_, F_SETFL, O_NONBLOCK);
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
  id_ = -1;
  read_output();
  close(channel_);
  close(output_);
  return status_;
}

std::string Process::take_output() { return std::exchange(printed_, {}); }

}  // namespace attncheck
