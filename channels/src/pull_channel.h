#pragma once

#include <atomic>

#include "cursor.h"
#include "tensorway/backend/transfer_table.h"

namespace tensorway::channels {

/// Below this, waking a helper thread takes about as long as it saves.
inline constexpr std::size_t kBytesPerThread = 2 * kStepBytes;

/// The receiver copies straight out of the sender's memory. Called under the progress lock; the copies run
/// outside it, on several threads if the transfer is large.
///
///     sender: "offer", with the addresses and a generation        receiver: "done" or "failed"
///
/// A subclass supplies the way into that memory, and checks the generation after each copy.
class PullChannel : public Channel, public std::enable_shared_from_this<PullChannel> {
 public:
  void send(TransferId id, Ranges source, Completion done) final;
  void revoke(TransferId id) final;
  void recv(TransferId id, Ranges target, Completion done) final;
  void discard(TransferId id) final { answer(id, std::nullopt); }
  bool stop_receiving(TransferId id) final;
  void on_control(Bytes message) final;
  void abort(const Error& reason) override;

 protected:
  /// A word in the sender's memory, which holds a unique value until the sender takes its buffers back.
  struct Generation {
    std::atomic<std::uint64_t>* address;
    std::uint64_t value;

    /// Throws unless `seen`, which was read at the address, is that value.
    void check(std::uint64_t seen) const;
  };

  /// A send. It stays in its table until the receiver has answered, who may read the word until then.
  struct Offer : TransferState {
    std::atomic<std::uint64_t> generation;
  };

  /// What one copy moves. The two lists have the same sizes, and at most `IOV_MAX` pieces.
  struct Pieces {
    detail::Vector<iovec> remote;
    detail::Vector<iovec> local;
  };

  /// A receive, from its offer on.
  struct Pull : TransferState {
    /// Begins a copy of the next bytes. With the last ones the transfer succeeds, unless a copy fails.
    Pieces claim(std::size_t most_bytes);

    Generation generation{};
    detail::Vector<Range> offered;
    Cursor remote;
    Cursor local;
  };

  explicit PullChannel(ChannelHost& host);

  /// Reaches the other end's `on_setup`.
  void send_setup(Bytes message) {
    host_.send_control(WireWriter().put(Word::kSetup).append(message).bytes());
  }
  virtual void on_setup(WireReader& message) = 0;
  /// Has threads call `copy` until the transfer has ended.
  virtual void start(const std::shared_ptr<Pull>& pull);
  /// Without the lock, on several threads at once. Throws unless all that it copied is what was offered.
  virtual void copy(Pieces& pieces, const Generation& generation) const = 0;
  /// The offer that had this generation is about to end, and its memory may be freed next. A subclass whose
  /// readers would not survive that counts them as a copy.
  virtual void await_readers(const std::shared_ptr<Offer>& /*offer*/, std::uint64_t /*generation*/) {}

  ChannelHost& host_;
  Engine& engine_;

 private:
  enum class Word : std::uint8_t { kSetup = 1, kOffer = 2, kDone = 3, kFailed = 4 };

  void take_back(const std::shared_ptr<Offer>& offer, std::uint64_t new_generation);
  void on_offer(TransferId id, WireReader& reader);
  void post_step(std::shared_ptr<Pull> pull);
  /// Without the lock. Returns whether more is left.
  bool copy_next(Pull& pull);
  void answer(TransferId id, const Failure& outcome);

  const std::uint64_t first_generation_;
  TransferTable<Offer> sends_;
  TransferTable<Pull> receives_;
};

}  // namespace tensorway::channels
