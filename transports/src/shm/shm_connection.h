#pragma once

#include <atomic>
#include <memory>

#include "shm/ring.h"
#include "tensorway/backend/transport.h"

namespace tensorway::transports {

/// Two rings in shared memory. A Unix socket beside them brings the memory across, wakes an end that sleeps,
/// and tells of the peer's death.
class ShmConnection final : public Connection, Pollable {
 public:
  /// The accepting end, which waits for the memory.
  ShmConnection(Engine& engine, Fd socket);
  /// The dialling end, which makes it.
  ShmConnection(Engine& engine, Fd socket, std::size_t ring_bytes);

  void want(Readiness events) override;
  std::size_t read(std::span<const iovec> into) override;
  std::size_t write(std::span<const iovec> from) override;
  void close() override;
  [[nodiscard]] std::string peer_address() const override;
  [[nodiscard]] std::optional<pid_t> peer_process() const override;

 private:
  struct Rings {
    Rings(const Fd& memory, bool dialling)
        : segment(memory), in(segment, dialling ? 1 : 0), out(segment, dialling ? 0 : 1) {}
    Segment segment;
    RingEnd<RingRole::kReader> in;
    RingEnd<RingRole::kWriter> out;
  };

  bool poll() override;
  bool arm() override;
  void disarm() override;

  void watch();
  void on_socket_ready();
  void receive_memory();
  void ring_doorbell() const;
  [[nodiscard]] Readiness readiness() const;

  Engine& engine_;
  Fd socket_;
  std::unique_ptr<FdWatch> watch_;
  Readiness wanted_;
  /// Constant once the connection has carried a byte.
  std::unique_ptr<Rings> rings_;
  std::atomic<bool> ended_ = false;
};

}  // namespace tensorway::transports
