#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "random.h"
#include "tensorway/conformance/payload.h"
#include "tensorway/conformance/suite.h"

namespace tensorway::conformance {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;

/// A message as both ends know it beforehand. Its contents follow from the seed, the direction and `id`.
struct Plan {
  std::uint64_t id = 0;
  std::vector<std::size_t> sizes{};
  Lane lane = kNoLane;
  Layout layout = Layout::kScattered;
  /// Starts with `id`, as far as that fits.
  std::size_t metadata_bytes = sizeof(std::uint64_t);
};

/// `count` messages of one buffer each, numbered from 0.
std::vector<Plan> series(std::size_t count, std::size_t size);

/// The `Plan::id` of a message with at least the default metadata.
std::uint64_t id_of(const Descriptor& descriptor);

/// A send or a receive that has been started.
struct Transfer {
  std::string name;
  Payload payload;
  std::uint64_t key = 0;
  Operation<void> operation;
};

/// How a case ended at one end. The values travel on the wire.
enum class CaseStatus : char { kPassed = 'p', kFailed = 'f', kStuck = 's', kUnusable = 'u' };

struct CaseResult {
  CaseStatus status = CaseStatus::kPassed;
  std::string text{};
};

/// Ends a case. Any other exception fails it.
struct CaseEnded : std::runtime_error {
  CaseEnded(CaseStatus how, const std::string& text) : std::runtime_error(text), status(how) {}
  CaseStatus status;
};

/// Fails the case by throwing.
void require(bool condition, const std::string& problem);

/// One end of a running case: the pipe under test, and a second one on which the ends agree where they are.
/// No wait outlasts the case's deadline. Any thread may move messages; the rest is for the case's own.
class Side {
 public:
  /// `open` dials or accepts a pipe to test.
  Side(Pipe control, std::function<Pipe(Side&)> open, Context& context, const Registry& registry,
       Options options, bool drives);

  Pipe& pipe() { return *pipe_; }
  Context& context() { return context_; }
  [[nodiscard]] bool drives() const { return drives_; }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const Registry& registry() const { return registry_; }
  /// For cases that need a transfer to take a while, and would only get slower with a larger one.
  [[nodiscard]] std::size_t large_size() const { return std::min(options_.max_bytes, 40 * kMiB); }
  [[nodiscard]] Device own_device() const { return drives_ ? options_.device : options_.peer_device; }
  [[nodiscard]] Device other_device() const { return drives_ ? options_.peer_device : options_.device; }
  [[nodiscard]] bool only_cpus() const { return own_device().is_cpu() && other_device().is_cpu(); }
  [[nodiscard]] Clock::duration time_left() const;
  /// Gives the same numbers at both ends.
  [[nodiscard]] Random random() const { return Random(options_.seed); }

  /// Returns once the other end has called it too, with that end's `value`.
  std::uint64_t barrier(std::uint64_t value = 0);
  /// Both ends call it to go on with a fresh pipe.
  void reconnect();
  /// Closes the pipe under test, and trades this end's result for the other's.
  CaseResult exchange_results(const CaseResult& own);
  /// What the pipe has seen a channel do wrong, which need not have failed any operation. Empty if nothing.
  [[nodiscard]] std::string channel_violation() const;

  /// Runs `body(0)` to `body(count - 1)` on a thread each. The first failure closes the pipe, so that the
  /// other threads do not wait for the deadline, and is thrown.
  void in_parallel(std::size_t count, const std::function<void(std::size_t)>& body);

  template <typename T>
  const Failure& outcome(const Future<T>& future, const std::string& what) const {
    if (!future.wait_for(time_left()))
      throw CaseEnded(CaseStatus::kStuck, what + " never completed: it was still pending at the deadline");
    return future.failure();
  }

  template <typename T>
  T value(Future<T> future, const std::string& what) const {
    if (const Failure& failure = outcome(future, what)) require(false, what + " failed: " + failure->what());
    return std::move(future).get();
  }

  /// Returns whether `future` succeeded. Errors of other kinds than `allowed` fail the case.
  template <typename T>
  bool succeeded(const Future<T>& future, const std::string& what,
                 std::initializer_list<ErrorKind> allowed) const {
    return succeeded_or_allowed(outcome(future, what), what, allowed);
  }

  /// The blank buffers for `plan`, with no operation yet.
  [[nodiscard]] Transfer prepare_send(const Plan& plan) const;
  /// Fills them and sends them.
  void start_send(Transfer& prepared, const Plan& plan, Timeout timeout = {});
  Transfer start_send(const Plan& plan, Timeout timeout = {});
  std::vector<Transfer> start_sends(const std::vector<Plan>& plans);
  Descriptor next();
  /// The next descriptor, which must be that of `plan`.
  Descriptor expect(const Plan& plan);
  /// The targets for `plan`, with no operation yet.
  [[nodiscard]] Transfer prepare_receive(const Plan& plan) const;
  Transfer start_receive(Descriptor descriptor, const Plan& plan, Timeout timeout = {});
  /// Requires success, the release, and the right contents: a send must not have changed them either.
  void finish(const Transfer& transfer) const;
  void finish(const std::vector<Transfer>& transfers) const;
  void await_release(const Transfer& transfer) const;

  void send(const Plan& plan) { finish(start_send(plan)); }
  void receive(const Plan& plan) { finish(start_receive(expect(plan), plan)); }

 private:
  static bool succeeded_or_allowed(const Failure& failure, const std::string& what,
                                   std::initializer_list<ErrorKind> allowed);
  [[nodiscard]] Home home() const;
  [[nodiscard]] std::uint64_t key(const Plan& plan, bool sending) const;
  [[nodiscard]] std::vector<std::byte> metadata(const Plan& plan, bool sending) const;
  void check(const Descriptor& descriptor, const Plan& plan) const;
  void send_note(const std::string& note);
  /// The other end's value at its next barrier, or nothing once it has sent its result.
  std::optional<std::uint64_t> receive_note();

  Pipe control_;
  std::function<Pipe(Side&)> open_;
  Context& context_;
  const Registry& registry_;
  Options options_;
  bool drives_;
  Clock::time_point deadline_;
  std::optional<Pipe> pipe_;
  /// Outlasts a wait that ran into the deadline, since it may yet bring the result.
  std::optional<Future<Descriptor>> next_note_;
  std::optional<CaseResult> other_result_;
};

}  // namespace tensorway::conformance
