// A spawned process with a channel of its own. Whatever it prints is kept apart, and only the end of it.
#pragma once

#include <sys/types.h>

#include "fuzz/process/time_given.hpp"
#include "fuzz/protocol/messages.hpp"

namespace attncheck {

class Process {
 public:
  // Gets the other ends of the channel and of the output, and may start the process in its own way.
  using Starter = std::function<std::optional<pid_t>(int channel, int output)>;

  // The command runs unless `starter` has started a process. A program without a slash is looked up on PATH.
  explicit Process(const std::vector<std::string>& command, const Starter& starter = {});
  ~Process() { end(); }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  bool send(std::string_view line) const { return send_line(channel_, line); }
  bool send_descriptors(const std::array<int, 2>& descriptors) const;

  // The next line, if one comes within a moment.
  std::optional<std::string> poll_line();
  bool has_ended() const { return ended_; }
  TimeGiven stopwatch() const { return TimeGiven(id_); }

  // Kills the process and all that it started, if they still run. Returns its wait status.
  int end();

  // The last lines that it printed since the previous call.
  std::string take_output();

 private:
  bool read_output();

  pid_t id_ = -1;
  int channel_ = -1, output_ = -1;
  int status_ = 0;
  bool ended_ = false, output_open_ = true;
  LineReader reader_;
  std::string printed_;
};

}  // namespace attncheck
