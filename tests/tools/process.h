#pragma once

#include <sys/types.h>

#include <cstdio>
#include <memory>
#include <string>
#include <vector>

namespace tensorway::testing {

struct Outcome {
  /// As a shell gives it: the exit code, or 128 plus the signal.
  int status = 0;
  std::string out;
  std::string err;
};

/// The `tensorway` command, running with this process's environment. Killed if it is not finished.
class Command {
 public:
  explicit Command(std::vector<std::string> arguments);
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  ~Command();

  [[nodiscard]] pid_t pid() const { return pid_; }
  /// The process that the command has started.
  [[nodiscard]] pid_t child() const;

  /// These block for the next line, and give it without its end.
  std::string out_line();
  std::string err_line();

  /// Returns once the command has exited and every process that it started has closed its output.
  Outcome finish();

 private:
  using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

  pid_t pid_ = -1;
  File out_{nullptr, &std::fclose};
  File err_{nullptr, &std::fclose};
};

inline Outcome run(std::vector<std::string> arguments) { return Command(std::move(arguments)).finish(); }

}  // namespace tensorway::testing
