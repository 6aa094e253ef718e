#pragma once

#include <sys/socket.h>

#include <memory>
#include <string>
#include <vector>

#include "tensorway/backend/engine.h"

namespace tensorway {

// How a backend hears from the outside. All of it is used, and calls back, under the progress lock.

struct Readiness {
  bool read = false;
  bool write = false;
  bool operator==(const Readiness&) const = default;
};

/// Reports for as long as a descriptor is ready. An error or hang-up counts as both kinds of readiness.
class FdWatch {
 public:
  /// A thread that spins polls hot descriptors itself. Cold ones cost it nothing and a sleeping thread
  /// serves them.
  enum class Heat { kCold, kHot };

  FdWatch(Engine& engine, int fd, Heat heat, Callback<void(Readiness)> on_ready);
  FdWatch(const FdWatch&) = delete;
  FdWatch& operator=(const FdWatch&) = delete;
  /// Needs the lock too, and must come before the descriptor is closed. `on_ready` may destroy the watch.
  ~FdWatch();

  void want(Readiness events);

 private:
  struct Handle;
  Handle* handle_;
};

/// A source of events in memory, which a spinning thread checks without a system call.
class Pollable {
 public:
  /// Handles what is ready; returns whether there was anything.
  virtual bool poll() = 0;
  /// Nobody is going to poll: see to it that the next event makes a watched descriptor ready. Returns false
  /// if an event is there already.
  virtual bool arm() = 0;
  virtual void disarm() = 0;

 protected:
  ~Pollable() = default;
};

void add_pollable(Engine& engine, Pollable& source);
void remove_pollable(Engine& engine, Pollable& source);
/// Call when a source starts to wait for something else, so that it is armed anew.
void rearm_pollables(Engine& engine);

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = 0;

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  [[nodiscard]] std::string host() const;
  [[nodiscard]] int port() const;
  [[nodiscard]] bool is_loopback() const;
};

/// Gives nothing unless `host` is a numeric address. Needs no lock.
std::vector<SocketAddress> parse_address(const std::string& host, int port);
/// Blocks, so call it without the lock. Throws `InvalidArgument`.
std::vector<SocketAddress> resolve_now(const std::string& host, int port);

/// Looks a host name up in the background. Destroying it, under the lock, cancels the callback.
class Resolver {
 public:
  /// `problem` says why there is no address.
  using Done = Callback<void(std::vector<SocketAddress> addresses, const std::string& problem)>;

  Resolver(Engine& engine, const std::string& host, int port, Done done);
  Resolver(const Resolver&) = delete;
  Resolver& operator=(const Resolver&) = delete;
  ~Resolver();

 private:
  struct Request;
  Request* request_;
};

}  // namespace tensorway
