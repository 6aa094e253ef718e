#include "conformance/worker_process.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "commands.h"

namespace tensorway::tools {
namespace {

constexpr std::size_t kMaxPacketBytes = std::size_t{256} << 10;

std::optional<std::string> read_packet(int socket) {
  std::string packet(kMaxPacketBytes, '\0');
  const ssize_t size = TEMP_FAILURE_RETRY(recv(socket, packet.data(), packet.size(), 0));
  if (size <= 0) return std::nullopt;
  packet.resize(size);
  return packet;
}

/// An end that has gone shows at the next read.
void write_packet(int socket, std::string_view packet) {
  if (TEMP_FAILURE_RETRY(send(socket, packet.data(), packet.size(), MSG_NOSIGNAL)) < 0 && errno == EMSGSIZE)
    throw InvalidArgument("a message between the command's processes is too long");
}

std::string describe_exit(int status) {
  if (WIFEXITED(status)) return fmt::format("the process exited with status {}", WEXITSTATUS(status));
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only the main thread gets here
  return fmt::format("the process crashed with signal {} ({})", WTERMSIG(status),
                     strsignal(WTERMSIG(status)));
}

std::string hung_for(Clock::duration timeout, std::string_view doing) {
  return fmt::format("the process hung{}, and was killed after {:.0f} s", doing,
                     std::chrono::duration<double>(timeout).count());
}

}  // namespace

WorkerProcess::WorkerProcess() {
  // An ignored SIGCHLD is inherited, and would free the child's id for reuse before we signal it.
  std::signal(SIGCHLD, SIG_DFL);
  std::array<int, 2> ends{};
  socket_ = Fd::open(
      [&] { return socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0 ? ends[0] : -1; });
  if (!socket_) throw Overloaded("cannot start a process: " + describe_errno(errno));
  const Fd far_end = Fd::open([&] { return ends[1]; });

  std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::string command = kWorkerCommand;
  const std::array<char*, 3> arguments{program.data(), command.data(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, far_end.get(), STDIN_FILENO);
  // What a backend's library prints must not end up in the report.
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  const int error = posix_spawn(&pid_, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw Overloaded(fmt::format("cannot start {}: {}", program, describe_errno(error)));
}

WorkerProcess::~WorkerProcess() {
  if (pid_ > 0) reap();
}

int WorkerProcess::reap() {
  int status = 0;
  kill(pid_, SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  pid_ = -1;
  return status;
}

bool WorkerProcess::await_input(Clock::duration timeout) const {
  pollfd readable{.fd = socket_.get(), .events = POLLIN, .revents = 0};
  const std::int64_t limit = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
  return TEMP_FAILURE_RETRY(poll(&readable, 1, static_cast<int>(std::min<std::int64_t>(limit, INT_MAX)))) > 0;
}

std::string WorkerProcess::ask(std::string_view request, Clock::duration timeout) {
  if (pid_ < 0) throw PeerLost("the process has ended");
  write_packet(socket_.get(), request);
  if (!await_input(timeout)) {
    reap();
    throw TimedOut(hung_for(timeout, ""));
  }
  if (std::optional<std::string> answer = read_packet(socket_.get())) return std::move(*answer);
  throw PeerLost(describe_exit(reap()));
}

std::string WorkerProcess::stop(Clock::duration timeout) {
  if (pid_ < 0) return {};
  shutdown(socket_.get(), SHUT_WR);
  // The socket closes only once the exit status is settled.
  const bool ended = await_input(timeout);
  const int status = reap();
  if (!ended) return hung_for(timeout, " while closing its context");
  return status == 0 ? "" : describe_exit(status);
}

void become_worker() {
  // Had the parent died before this, the input would have ended.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A program that a backend starts must not keep the socket open.
  fcntl(STDIN_FILENO, F_SETFD, FD_CLOEXEC);
}

std::optional<std::string> next_request() { return read_packet(STDIN_FILENO); }

void answer_request(std::string_view answer) { write_packet(STDIN_FILENO, answer); }

}  // namespace tensorway::tools
