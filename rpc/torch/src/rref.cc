#include <ATen/core/jit_type.h>
#include <ATen/core/rref_interface.h>

#include "codec/values.h"
#include "profiling.h"
#include "tensorway/rpc/detail/waiting.h"
#include "tensorway/torch/detail/borrowing.h"
#include "tensorway/torch/detail/calls.h"
#include "tensorway/torch/detail/operators.h"
#include "tensorway/torch/devices.h"

namespace tensorway::rpc {
namespace {

using detail::RRefAccess;

/// An `RRef` inside an `IValue`.
class BoxedRRef final : public c10::RRefInterface {
 public:
  explicit BoxedRRef(RRef boxed) : rref(std::move(boxed)) {}

  [[nodiscard]] c10::worker_id_t owner() const override {
    return static_cast<c10::worker_id_t>(rref.owner().id);
  }
  [[nodiscard]] std::string ownerName() const override { return rref.owner().name; }
  [[nodiscard]] bool isOwner() const override { return rref.is_owner(); }
  [[nodiscard]] bool confirmedByOwner() const override { return rref.confirmed_by_owner(); }
  // NOLINTNEXTLINE(readability-const-return-type): the base's
  [[nodiscard]] const c10::TypePtr type() const override { return c10::AnyType::get(); }

  const RRef rref;
};

const RRef& unbox(const c10::IValue& value) {
  const auto* boxed = value.isRRef() ? dynamic_cast<const BoxedRRef*>(value.toRRef().get()) : nullptr;
  if (boxed == nullptr) throw InvalidArgument("expected an RRef of tensorway's, but got " + value.tagKind());
  return boxed->rref;
}

class IValueRRefValue final : public detail::RRefValue {
 public:
  explicit IValueRRefValue(c10::IValue value) : value_(std::move(value)) {}

  [[nodiscard]] detail::UnencodedMessage encode(bool /*for_python*/, std::size_t max_nesting) const override {
    return detail::write_result(value_, max_nesting);
  }
  [[nodiscard]] c10::IValue to_ivalue() const override { return value_; }

 private:
  const c10::IValue value_;
};

/// Under a profiler, waits for the response of the `remote` call, which carries the callee's events. It was
/// sent before the value could be fetched, but may arrive later.
void await_profile(const Future<Message>& creation, InterruptCheck check) {
  if (creation.valid() && detail::profiling()) creation.wait(check);
}

}  // namespace

RRef::RRef(const c10::IValue& value) : RRef(unbox(value)) {}

RRef::operator c10::IValue() const {
  return c10::intrusive_ptr<c10::RRefInterface>(c10::make_intrusive<BoxedRRef>(*this));
}

c10::IValue RRef::to_here(Timeout timeout, const c10::IValue& out) const {
  if (is_owner() && out.isNone()) return RRefAccess::outcome(*this, timeout, nullptr)->to_ivalue();
  const Future<Message> response =
      RRefAccess::fetch_now(*this, /*for_python=*/false, {.timeout = timeout}, nullptr, out);
  return detail::read_result(detail::decode_response(response.get()),
                             reference_.agent().config().max_nesting);
}

c10::IValue RRef::local_value() const { return RRefAccess::outcome(*this, {}, nullptr)->to_ivalue(); }

void RRefAccess::check(const RRef& rref) {
  if (const Future<Message>& creation = rref.creation_;
      creation.valid() && creation.done() && creation.failure())
    Error(creation.failure()->kind(), std::string("RRef creation failed: ") + creation.failure()->what())
        .raise();
  if (const Failure failure = rref.reference_.failure()) failure->raise();
}

PendingCall RRefAccess::fetch(const RRef& rref, bool for_python, const SendOptions& options,
                              const c10::IValue& out) {
  check(rref);
  UnencodedMessage request{
      .type = for_python ? MessageType::PYTHON_RREF_FETCH_CALL : MessageType::SCRIPT_RREF_FETCH_CALL,
      .references = {rref.reference_},
      .out = out};
  return call(rref.reference_.agent(), rref.owner().id, std::move(request), options, [] { return "to_here"; },
              {.details = details_of_call_to(rref.reference_, "to_here")});
}

Future<Message> RRefAccess::fetch_now(const RRef& rref, bool for_python, const SendOptions& options,
                                      InterruptCheck check, const c10::IValue& out) {
  const PendingCall fetching = fetch(rref, for_python, options, out);
  wait_or_reclaim(rref.reference_.agent(), fetching, check);
  Future<Message> response = fetching.result;
  if (response.failure()) {
    // The call that was to create the value may have a more exact error.
    RRefAccess::check(rref);
    response.failure()->raise();
  }
  await_profile(rref.creation_, check);
  return response;
}

std::shared_ptr<detail::RRefValue> RRefAccess::outcome(const RRef& rref, Timeout timeout,
                                                       InterruptCheck check) {
  const Future<SharedValue> value = rref.reference_.value();
  if (!value.done()) {
    // A call that was refused outright has told nobody.
    RRefAccess::check(rref);
    const Waiting waiting(rref.reference_);
    if (!timeout) {
      value.wait(check);
    } else if (!value.wait_for(*timeout, check)) {
      throw TimedOut("RPC ran for more than its time-out: the RRef's value has not been made yet");
    }
  }
  if (value.failure()) RRefAccess::check(rref);
  auto outcome = std::dynamic_pointer_cast<RRefValue>(value.get());
  if (!outcome) throw InvalidArgument("the reference is to something other than a function's result");
  await_profile(rref.creation_, check);
  outcome->handover.take();
  return outcome;
}

std::shared_ptr<detail::RRefValue> detail::rref_value_of(const Agent& agent, c10::IValue value) {
  std::vector<at::Tensor> tensors;
  map_leaves(value, [&](const c10::IValue& leaf) {
    // The promise of `borrowed` ends with the call, and the value outlasts that.
    if (leaf.isTensor() && leaf.toTensor().defined())
      set_copy_hint(tensors.emplace_back(leaf.toTensor()), CopyHint::kNone);
    return leaf;
  });
  auto outcome = std::make_shared<IValueRRefValue>(std::move(value));
  if (!agent.streams()->empty()) outcome->handover = {agent.streams(), device_memory_of(tensors)};
  return outcome;
}

}  // namespace tensorway::rpc
