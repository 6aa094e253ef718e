#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "cursor.h"

namespace tensorway::channels {

/// Below this, waking a helper takes about as long as it saves.
inline constexpr std::size_t kBytesPerThread = 2 * kStepBytes;

/// The receiver copies straight out of the sender's memory, and then says so. Called under the progress
/// lock; the copies run outside it, on several threads if the transfer is large.
///
/// A subclass supplies the way into that memory, and checks the offer's generation with each copy.
class PullChannel : public Channel, public std::enable_shared_from_this<PullChannel> {
 public:
  void send(TransferId id, Ranges source, Completion done) final;
  void revoke(TransferId id) final;
  void recv(TransferId id, Ranges target, Completion done) final;
  void discard(TransferId id) final;
  bool stop_receiving(TransferId id) final;
  void on_control(Bytes message) final;
  void abort(const Error& reason) final;

 protected:
  /// A word in the sender's memory that has this value, which no other has, for as long as an offer stands.
  struct Generation {
    std::atomic<std::uint64_t>* address;
    std::uint64_t value;

    /// Throws unless what was read there is that value.
    void check(std::uint64_t seen) const;
  };

  explicit PullChannel(ChannelHost& host);

  /// Reaches the other end's `on_setup`.
  void send_setup(Bytes message);
  virtual void on_setup(WireReader& message) = 0;

  /// Without the lock, on several threads at once. The two lists have the same sizes, and at most `IOV_MAX`
  /// pieces. Throws unless all that it copied is what the sender offered.
  virtual void pull(std::span<iovec> remote, std::span<iovec> local, const Generation& generation) const = 0;
  /// Generations have just been changed, all of them if `closing`, and their memory may be freed next.
  virtual void shut_out_readers(bool /*closing*/) {}

  /// For a subclass that carries device memory, in place of `pull`. Gives a test for `Engine::watch` that
  /// copies the pieces between the devices of `target`.
  virtual std::function<bool()> pull_by_device(std::span<const iovec> /*remote*/,
                                               std::span<const iovec> /*local*/, const Range& /*target*/,
                                               const Generation& /*generation*/) {
    return []() -> bool { throw InvalidArgument("this channel carries only CPU memory"); };
  }
  /// Calls `then` once no device is reading for the offer that had this generation.
  virtual void after_devices(std::uint64_t /*generation*/, Task then) { then(); }

  ChannelHost& host_;

 private:
  enum class Word : std::uint8_t { kSetup = 1, kOffer = 2, kDone = 3, kFailed = 4 };

  /// Kept until the receiver has answered, even if it was revoked.
  struct Offer {
    std::atomic<std::uint64_t> generation;
    Completion done;
    bool by_device = false;
  };

  struct Pull {
    TransferId id = 0;
    Generation generation{};
    detail::Vector<Range> offered;
    Cursor remote;
    Cursor local;
    Completion done;
    Failure failure;
    /// The receiver no longer wants it, which to the sender is as if it were discarded.
    bool stopped = false;
    /// Steps and helpers that are copying now.
    std::size_t copiers = 0;
  };

  void on_offer(TransferId id, WireReader& reader);
  /// Copies one piece of the transfer; returns whether more is left.
  bool copy_some(Pull& transfer);
  void step(std::shared_ptr<Pull> transfer);
  void step_by_device(const std::shared_ptr<Pull>& transfer, const Range& target);
  void finish_if_over(Pull& transfer);
  [[nodiscard]] std::uint64_t generation_of(TransferId id) const {
    return (first_generation_ + id) | std::uint64_t{1} << 63U;
  }
  /// Once readers are shut out.
  void take_back(TransferId id, Offer& offer, const Error& reason);

  Engine& engine_;
  Failure aborted_;
  const std::uint64_t first_generation_;
  detail::Map<TransferId, Offer> offers_;
  /// From the offer until the transfer is over.
  detail::Map<TransferId, std::shared_ptr<Pull>> pulls_;
};

}  // namespace tensorway::channels
