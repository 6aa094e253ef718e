#include "conformance/peer.h"

#include <gtest/gtest.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <iostream>
#include <sstream>
#include <system_error>

namespace tensorway::test {
namespace {

constexpr int kPatienceMs = 30'000;

bool becomes_readable(int descriptor) {
  pollfd entry{descriptor, POLLIN, 0};
  return poll(&entry, 1, kPatienceMs) == 1;
}

}  // namespace

Peer::Peer(const Settings& flags, const Settings& settings) : errors_(memfd_create("stderr", MFD_CLOEXEC)) {
  std::array<int, 2> ends{};
  if (errors_ < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "making the peer's standard streams");
  }
  socket_ = ends[0];

  Settings words{TEST_PEER_PROGRAM};
  words.insert(words.end(), flags.begin(), flags.end());
  words.insert(words.end(), settings.begin(), settings.end());
  std::vector<char*> argv;
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors_, STDERR_FILENO);
  const int error = posix_spawn(&pid_, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error != 0) throw std::system_error(error, std::generic_category(), "starting " + words[0]);

  for (char letter = 0; becomes_readable(socket_) && read(socket_, &letter, 1) == 1; url_ += letter) {
    if (letter == '\n') return;
  }
  kill();
  throw std::runtime_error("the peer did not come up: " + errors());
}

Peer::~Peer() {
  if (pid_ > 0) finish();
  if (testing::Test::HasFailure()) std::cerr << "The peer's stderr:\n" << errors();
  close(socket_);
  close(errors_);
}

void Peer::freeze() const {
  ::kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void Peer::thaw() const { ::kill(pid_, SIGCONT); }

void Peer::kill() {
  if (pid_ <= 0) return;
  ::kill(pid_, SIGKILL);
  int status = 0;
  waitpid(std::exchange(pid_, -1), &status, 0);
  EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) << "the peer had already ended: " << status;
  EXPECT_EQ(errors().find("Sanitizer"), std::string::npos);
}

std::string Peer::finish() {
  if (pid_ <= 0) return errors();
  thaw();
  shutdown(socket_, SHUT_WR);
  if (becomes_readable(socket_)) {
    int status = 0;
    waitpid(std::exchange(pid_, -1), &status, 0);
    EXPECT_EQ(status, 0) << "the peer did not exit cleanly";
  } else {
    ADD_FAILURE() << "the peer hangs instead of exiting";
    kill();
  }
  return errors();
}

std::string Peer::errors() const {
  std::ostringstream text;
  text << std::ifstream("/proc/self/fd/" + std::to_string(errors_)).rdbuf();
  return text.str();
}

}  // namespace tensorway::test
