#include "echo_process.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <limits>
#include <system_error>

#include "echo.h"
#include "tensorway/tensorway.h"

namespace tensorway::tools {
namespace {

[[noreturn]] void run_child(const Config& config, pid_t parent, int socket) {
  // The parent may have died before the request took effect.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(1);
  const auto tell = [socket](std::string_view text) { send(socket, text.data(), text.size(), MSG_NOSIGNAL); };
  try {
    Context context(builtin_registry(), config);
    Listener listener = context.listen(listen_url(config, "127.0.0.1"));
    tell(listener.url());
    Pipe pipe = listener.accept().get();
    serve_echoes(context, pipe);
  } catch (const std::exception& error) {
    // The parent does the reporting: it learns of later errors through the pipe.
    tell(error.what());
    _exit(1);
  }
  _exit(0);
}

}  // namespace

EchoProcess::EchoProcess(const Config& config) : timeout_(config.connect_timeout) {
  // An ignored SIGCHLD is inherited, and would free the child's id for reuse before we signal it.
  std::signal(SIGCHLD, SIG_DFL);
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot start the peer process");
  }
  const pid_t parent = getpid();
  child_ = fork();
  const int cause = errno;
  if (child_ == 0) run_child(config, parent, ends[1]);
  socket_ = ends[0];
  close(ends[1]);
  if (child_ < 0) {
    close(socket_);
    throw std::system_error(cause, std::generic_category(), "cannot start the peer process");
  }
}

EchoProcess::~EchoProcess() {
  kill(child_, SIGKILL);
  waitpid(child_, nullptr, 0);
  close(socket_);
}

std::string EchoProcess::url() const {
  pollfd readable{.fd = socket_, .events = POLLIN, .revents = 0};
  const auto limit = std::min<std::int64_t>(timeout_.count(), std::numeric_limits<int>::max());
  if (poll(&readable, 1, static_cast<int>(limit)) <= 0) {
    throw TimedOut("the peer process did not start within connect_timeout_s");
  }
  std::string text(4096, '\0');
  text.resize(std::max<ssize_t>(recv(socket_, text.data(), text.size(), 0), 0));
  if (Url::parse(text).host == "127.0.0.1") return text;
  throw PeerLost("the peer process did not start: " + (text.empty() ? "it died" : text));
}

}  // namespace tensorway::tools
