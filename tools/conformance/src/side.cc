#include "side.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <stdexcept>
#include <utility>
#include "tensorway/backend/wire.h"

namespace tensorway::conformance {
namespace {

constexpr char kBarrier = 'm';
constexpr char kResult = 'v';

/// The ends start their clocks a little apart, and one that ran out of time must still be heard.
Clock::duration result_grace(const Options& options) {
  return std::clamp<Clock::duration>(options.deadline, std::chrono::seconds(1), std::chrono::seconds(5));
}

std::string name_of(const Plan& plan) {
  std::size_t bytes = 0;
  for (const std::size_t size : plan.sizes) bytes += size;
  return "message " + std::to_string(plan.id) + " (" + std::to_string(bytes) + " bytes in " +
         std::to_string(plan.sizes.size()) + " buffers)";
}

}  // namespace

std::vector<Plan> series(std::size_t count, std::size_t size) {
  std::vector<Plan> plans;
  for (std::size_t id = 0; id < count; ++id) plans.push_back({id, {size}});
  return plans;
}

std::uint64_t id_of(const Descriptor& descriptor) {
  const auto metadata = descriptor.metadata();
  require(metadata.size() >= sizeof(std::uint64_t), "a descriptor's metadata is cut short");
  std::uint64_t id = 0;
  for (std::size_t i = 0; i < sizeof id; ++i) id |= std::to_integer<std::uint64_t>(metadata[i]) << (8 * i);
  return id;
}

void require(bool condition, const std::string& problem) {
  if (!condition) throw std::runtime_error(problem);
}

void Side::in_parallel(std::size_t count, const std::function<void(std::size_t)>& body) {
  std::atomic<bool> failed = false;
  const auto guarded = [&](std::size_t index) {
    try {
      body(index);
    } catch (const std::exception&) {
      if (failed.exchange(true)) return;
      pipe().close();
      throw;
    }
  };
  std::vector<std::future<void>> threads;
  for (std::size_t i = 0; i < count; ++i) threads.push_back(std::async(std::launch::async, guarded, i));
  for (auto& thread : threads) thread.get();
}

Side::Side(Pipe control, std::function<Pipe(Side&)> open, Context& context, const Registry& registry,
           Options options, bool drives)
    : control_(std::move(control)),
      open_(std::move(open)),
      context_(context),
      registry_(registry),
      options_(std::move(options)),
      drives_(drives),
      deadline_(Clock::now() + options_.deadline) {}

Clock::duration Side::time_left() const {
  return std::max(deadline_ - Clock::now(), Clock::duration::zero());
}

void Side::send_note(const std::string& note) {
  const auto bytes = std::as_bytes(std::span(note));
  value(control_.send(bytes.first(std::min(bytes.size(), kMaxMetadataBytes))).result,
        "writing to the other end");
}

std::optional<std::uint64_t> Side::receive_note() {
  if (other_result_) return std::nullopt;
  if (!next_note_) next_note_ = control_.next();
  outcome(*next_note_, "waiting for the other end");
  const Descriptor descriptor = value(*std::exchange(next_note_, std::nullopt), "waiting for the other end");
  const auto bytes = descriptor.metadata();
  const std::string note(chars_of(bytes));
  if (note.starts_with(kBarrier)) return std::stoull(note.substr(1));
  require(note.size() > 1 && note[0] == kResult, "the other end does not run this suite");
  other_result_ = {static_cast<CaseStatus>(note[1]), note.substr(2)};
  return std::nullopt;
}

std::uint64_t Side::barrier(std::uint64_t value) {
  send_note(kBarrier + std::to_string(value));
  const auto answer = receive_note();
  if (!answer) throw std::runtime_error("the other end gave up");
  return *answer;
}

void Side::reconnect() {
  // Before the barrier, after which the other end would wait for a new pipe and miss the failure.
  const std::string found = channel_violation();
  require(found.empty(), found);
  barrier();
  pipe_ = open_(*this);
  value(pipe().connected(), "connecting");
  const std::string transport = pipe().info().transport;
  require(options_.transport.empty() || transport == options_.transport,
          "control frames travel by \"" + transport + "\", not \"" + options_.transport + "\"");
  barrier();
}

std::string Side::channel_violation() const {
  if (!pipe_) return {};
  for (const ChannelUse& use : pipe_->info().channels) {
    if (use.unusable == "it completed a transfer twice")
      return "channel " + use.name + use.unusable.substr(2);
  }
  return {};
}

CaseResult Side::exchange_results(const CaseResult& own) {
  // If this end is stuck the other probably is too, and is about to say where. Closing would hide that.
  if (own.status != CaseStatus::kStuck) pipe_.reset();
  deadline_ = std::max(deadline_, Clock::now()) + result_grace(options_);
  try {
    send_note(std::string{kResult, static_cast<char>(own.status)} + own.text);
    while (!other_result_) receive_note();
    return *other_result_;
  } catch (const std::exception& error) {
    const CaseStatus status =
        time_left() > Clock::duration::zero() ? CaseStatus::kFailed : CaseStatus::kStuck;
    return other_result_.value_or(CaseResult{status, std::string("gave no verdict: ") + error.what()});
  }
}

bool Side::succeeded_or_allowed(const Failure& failure, const std::string& what,
                                std::initializer_list<ErrorKind> allowed) {
  if (!failure) return true;
  require(std::ranges::find(allowed, failure->kind()) != allowed.end(),
          what + " failed with the wrong kind of error (" +
              std::to_string(static_cast<int>(failure->kind())) + "): " + failure->what());
  return false;
}

std::uint64_t Side::key(const Plan& plan, bool sending) const {
  return options_.seed * 1'000'003 + (2 * plan.id + (sending == drives_ ? 0 : 1)) * 104'729;
}

std::vector<std::byte> Side::metadata(const Plan& plan, bool sending) const {
  std::vector<std::byte> bytes(plan.metadata_bytes);
  write_pattern(bytes, ~key(plan, sending));
  for (std::size_t i = 0; i < std::min(bytes.size(), sizeof plan.id); ++i) {
    bytes[i] = static_cast<std::byte>(plan.id >> (8 * i));
  }
  return bytes;
}

Home Side::home() const {
  return {own_device(), other_device(),
          own_device().is_cpu() ? nullptr : &registry_.driver(own_device().type)};
}

Transfer Side::prepare_send(const Plan& plan) const {
  const std::uint64_t contents = key(plan, true);
  return {"sending " + name_of(plan), Payload(plan.sizes, contents, plan.layout, home()), contents, {}};
}

void Side::start_send(Transfer& prepared, const Plan& plan, Timeout timeout) {
  prepared.payload.fill(prepared.key);
  prepared.operation =
      pipe().send(metadata(plan, true), prepared.payload.buffers(), {.timeout = timeout, .lane = plan.lane});
}

Transfer Side::start_send(const Plan& plan, Timeout timeout) {
  Transfer transfer = prepare_send(plan);
  start_send(transfer, plan, timeout);
  return transfer;
}

std::vector<Transfer> Side::start_sends(const std::vector<Plan>& plans) {
  std::vector<Transfer> transfers;
  transfers.reserve(plans.size());
  for (const Plan& plan : plans) transfers.push_back(start_send(plan));
  return transfers;
}

Descriptor Side::next() { return value(pipe().next(), "waiting for a descriptor"); }

Descriptor Side::expect(const Plan& plan) {
  Descriptor descriptor = value(pipe().next(), "waiting for the descriptor of " + name_of(plan));
  check(descriptor, plan);
  return descriptor;
}

void Side::check(const Descriptor& descriptor, const Plan& plan) const {
  const std::string subject = "the descriptor that should be " + name_of(plan);
  require(std::ranges::equal(descriptor.metadata(), metadata(plan, false)), subject + " has other metadata");
  require(std::ranges::equal(descriptor.buffers(), plan.sizes, {}, &BufferInfo::size),
          subject + " has other sizes");
  require(std::ranges::all_of(descriptor.buffers(),
                              [this](const BufferInfo& info) {
                                return info.source == other_device() && info.target == own_device();
                              }),
          subject + " names other devices");
  require(descriptor.lane() == plan.lane, subject + " is on another lane");
}

Transfer Side::prepare_receive(const Plan& plan) const {
  const std::uint64_t contents = key(plan, false);
  return {"receiving " + name_of(plan), Payload(plan.sizes, ~contents, plan.layout, home()), contents, {}};
}

Transfer Side::start_receive(Descriptor descriptor, const Plan& plan, Timeout timeout) {
  check(descriptor, plan);
  Transfer transfer = prepare_receive(plan);
  transfer.operation = pipe().receive(std::move(descriptor), transfer.payload.buffers(), timeout);
  return transfer;
}

void Side::await_release(const Transfer& transfer) const {
  value(transfer.operation.released, "the release after " + transfer.name);
}

void Side::finish(const Transfer& transfer) const {
  value(transfer.operation.result, transfer.name);
  // Before the release: the result alone promises that the bytes are there.
  const std::string differences = transfer.payload.differences(transfer.key);
  require(differences.empty(), "after " + transfer.name + ", " + differences);
  await_release(transfer);
}

void Side::finish(const std::vector<Transfer>& transfers) const {
  for (const Transfer& transfer : transfers) finish(transfer);
}

}  // namespace tensorway::conformance
