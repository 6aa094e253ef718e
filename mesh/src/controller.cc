#include "tensorway/mesh/controller.h"

#include <ATen/EmptyTensor.h>

#include <set>

#include "tensorway/backend/attempt.h"
#include "tensorway/torch/tensors.h"

namespace tensorway::mesh {
namespace {

using rpc::detail::LockingPromise;

constexpr std::size_t kFullBatchBytes = std::size_t{64} << 10;
/// How long a command waits for company, if nothing is fetched.
constexpr Clock::duration kLinger = std::chrono::milliseconds(2);
/// How far the controller may be ahead of its workers, which bounds its memory and theirs.
constexpr std::size_t kMostUnsettled = 32'768;
constexpr std::size_t kMostUploadBytes = std::size_t{256} << 20;

const Effects kNoEffects;

void check_access(const Family& family, bool writes, std::size_t input) {
  if (family.lent_mutably)
    throw BorrowConflict(input, "it is borrowed mutably, so only the borrow has access");
  if (writes && family.shared_loans > 0)
    throw BorrowConflict(input, "it is borrowed, so nobody may write to it");
  if (writes && !family.writable) throw BorrowConflict(input, "it is a borrow that is not mutable");
}

}  // namespace

Family::~Family() {
  if (lender) place->controller->drop(*this);
}

Shard::~Shard() { family->place->controller->forget(*this); }

class Controller::Editing {
 public:
  explicit Editing(Controller& controller) : controller_(controller), lock_(controller.mutex_) {}
  Editing(const Editing&) = delete;
  Editing& operator=(const Editing&) = delete;

  ~Editing() {
    if (controller_.unsent_.empty() || controller_.closed_ || std::exchange(controller_.timer_set_, true))
      return;
    lock_.unlock();
    controller_.agent_.after(kLinger, [weak = controller_.weak_from_this()] {
      const std::shared_ptr<Controller> controller = weak.lock();
      if (!controller) return;
      {
        const std::lock_guard state(controller->mutex_);
        controller->timer_set_ = false;
      }
      controller->flush();
    });
  }

  void require_open() const {
    if (controller_.closed_) throw Closed("the mesh's context has been shut down");
  }

 private:
  Controller& controller_;
  std::unique_lock<std::mutex> lock_;
};

Controller::Part& Controller::select(StreamId stream, const PlacePtr& place) {
  std::shared_ptr<Batch>& batch = unsent_[stream];
  if (!batch) (batch = std::make_shared<Batch>())->bytes.put(stream);
  if (batch->bytes.bytes().size() >= kFullBatchBytes || history_.unsettled() > kMostUnsettled)
    crowded_ = true;
  if (batch->selected == nullptr || batch->selected->place != place) {
    const auto found = std::ranges::find(batch->parts, place, &Part::place);
    batch->selected = found != batch->parts.end() ? &*found : &batch->parts.emplace_back(Part{place});
    Command{.argument = write_slice(place->ranks).bytes()}.write(batch->bytes, kNoEffects);
  }
  return *batch->selected;
}

void Controller::append_plain(const Family& family, StreamId stream, const Command& command) {
  select(stream, family.place);
  command.write(unsent_[stream]->bytes, kNoEffects);
}

ShardPtr Controller::add_shard(std::shared_ptr<Family> family, History::EntryPtr made_by) {
  auto shard = c10::make_intrusive<Shard>();
  shard->id = ++last_id_;
  shard->membership = family->members.insert(family->members.end(), shard->id);
  shard->family = std::move(family);
  shard->made_by = std::move(made_by);
  return shard;
}

History::EntryPtr Controller::append(const Order& order, Shards& outputs) {
  c10::SmallVector<Shard*, 4> shards;
  for (const at::Tensor& input : order.inputs) {
    if (const Shard* shard = shards.emplace_back(Shard::of(input)))
      check_access(*shard->family, false, shards.size() - 1);
  }
  for (const std::uint32_t input : order.effects.mutated) check_access(*shards[input]->family, true, input);

  Part& part = select(order.stream, order.place);
  Batch& batch = *unsent_[order.stream];
  History::EntryPtr entry = part.entries.emplace_back(history_.add(order.site));
  Command command{order.kind, entry->command, {}, last_id_ + 1, order.argument, order.seed};
  for (std::size_t index = 0; index < shards.size(); ++index) {
    const Shard* shard = shards[index];
    command.inputs.push_back(shard != nullptr ? shard->id : kConstant | batch.constants.size());
    if (shard == nullptr) {
      batch.constants.push_back(
          {order.inputs[index], order.receivers.empty() ? order.place->ranks : order.receivers[index]});
      batch.upload_bytes += order.inputs[index].nbytes();
      upload_bytes_ += order.inputs[index].nbytes();
      if (upload_bytes_ > kMostUploadBytes) crowded_ = true;
      continue;
    }
    History::depend(entry, shard->made_by);
    History::depend(entry, *shard->family->last_write);
  }
  command.write(batch.bytes, order.effects);

  for (const std::uint32_t input : order.effects.mutated) *shards[input]->family->last_write = entry;
  for (const Effects::Output& output : order.effects.outputs) {
    if (output.base <= Effects::kIgnored) {
      shards.push_back(nullptr);
      continue;
    }
    std::shared_ptr<Family> family = output.base == Effects::kFresh
                                         ? std::shared_ptr<Family>(new Family{order.place, order.stream})
                                         : shards[output.base]->family;
    shards.push_back(outputs.emplace_back(add_shard(std::move(family), entry)).get());
  }
  return entry;
}

void Controller::mark_use(Family& family) {
  if (family.lender)
    append_plain(family, family.stream,
                 {.kind = Kind::kMark, .number = ++family.last_mark, .argument = bytes_of(family.loan)});
}

void Controller::mark_uses(const Order& order) {
  for (const at::Tensor& input : order.inputs) {
    if (const Shard* shard = Shard::of(input)) mark_use(*shard->family);
  }
}

Shards Controller::issue(const Order& order) {
  Shards outputs;
  const Editing editing(*this);
  editing.require_open();
  append(order, outputs);
  mark_uses(order);
  return outputs;
}

ShardPtr Controller::transfer(const Order& offer, const Order& take) {
  Shards outputs;
  const Editing editing(*this);
  editing.require_open();
  const History::EntryPtr offered = append(offer, outputs);
  offered->inputs_sound = true;
  mark_uses(offer);
  History::depend(append(take, outputs), offered);
  return outputs.front();
}

Future<const FaultPtr> Controller::watch(const Order& order) {
  LockingPromise<const FaultPtr> promise(agent_);
  Future<const FaultPtr> future = promise.future();
  Shards outputs;
  const Editing editing(*this);
  editing.require_open();
  const History::EntryPtr entry = append(order, outputs);
  mark_uses(order);
  entry->watched = true;
  watchers_.emplace(entry->command, std::move(promise));
  crowded_ = true;
  return future;
}

ShardPtr Controller::borrow(const Shard& lent, StreamId stream, bool mutably, std::uint32_t site) {
  Family& lender = *lent.family;
  const auto family = std::shared_ptr<Family>(new Family{lender.place, stream, lender.last_write});
  const Editing editing(*this);
  editing.require_open();
  check_access(lender, mutably, 0);
  mutably ? void(lender.lent_mutably = true) : void(++lender.shared_loans);
  const History::EntryPtr entry =
      select(lender.stream, lender.place).entries.emplace_back(history_.add(site));
  History::depend(entry, lent.made_by);
  family->lender = lent.family;
  family->writable = mutably;
  family->loan = entry->command;
  ShardPtr borrowed = add_shard(family, entry);
  append_plain(lender, lender.stream, {Kind::kLend, family->loan, {lent.id}});
  append_plain(*family, stream, {Kind::kBorrow, family->loan, {}, borrowed->id});
  // The borrow settles with the lender's batch, which should not go on to work that it does not need.
  crowded_ = true;
  return borrowed;
}

void Controller::end_loan(Family& borrowed) {
  Family& lender = *borrowed.lender;
  borrowed.writable ? void(lender.lent_mutably = false) : void(--lender.shared_loans);
  const std::array<std::uint64_t, 2> loan_and_mark{borrowed.loan, borrowed.last_mark};
  append_plain(lender, lender.stream, {.kind = Kind::kReclaim, .argument = bytes_of(loan_and_mark)});
  // If it is a borrow itself, its lender has to wait for these uses too.
  mark_use(lender);
}

void Controller::drop(Family& family) {
  if (agent_.inherited()) return;
  const Editing editing(*this);
  if (closed_) family.dropped = true;
  if (family.dropped) return;
  if (family.lent_mutably || family.shared_loans > 0)
    throw BorrowConflict(0, "it is borrowed; drop the borrow first");
  family.dropped = true;
  append_plain(family, family.stream, {Kind::kDrop, 0, {family.members.begin(), family.members.end()}});
  if (family.lender) end_loan(family);
}

void Controller::forget(const Shard& shard) {
  if (agent_.inherited()) return;
  const Editing editing(*this);
  Family& family = *shard.family;
  family.members.erase(shard.membership);
  if (!family.dropped && !closed_) append_plain(family, family.stream, {Kind::kDrop, 0, {shard.id}});
}

void Controller::flush() {
  const std::lock_guard in_order(sending_);
  std::map<StreamId, std::shared_ptr<Batch>> batches;
  {
    const std::lock_guard lock(mutex_);
    batches.swap(unsent_);
    crowded_ = false;
  }
  for (const auto& [stream, batch] : batches) send(stream, batch);
}

void Controller::send(StreamId stream, const std::shared_ptr<Batch>& batch) {
  std::set<rpc::WorkerId> ranks;
  for (Part& part : batch->parts) {
    part.unanswered = part.place->ranks.size();
    for (std::int64_t index = 0; index < part.unanswered; ++index)
      ranks.insert(static_cast<rpc::WorkerId>(part.place->ranks.at(index)));
  }
  batch->unanswered = ranks.size();
  const auto commands = std::make_shared<WireWriter>(std::move(batch->bytes));
  const std::vector<Constant> constants = std::exchange(batch->constants, {});
  const auto message_for = [&](rpc::WorkerId rank) {
    std::vector<at::Tensor> own;
    own.reserve(constants.size());
    for (const auto& [tensor, receivers] : constants)
      own.push_back(receivers.index(rank) ? tensor
                                          : at::Tensor(at::detail::empty_cpu({0}, tensor.scalar_type())));
    rpc::Message message{rpc::MessageType::MESH_COMMANDS};
    rpc::attach_tensors(message, own);
    // As a buffer, so that all ranks are sent the same memory.
    message.tensors.push_back(
        {const_cast<std::byte*>(commands->bytes().data()), commands->bytes().size(), commands});
    return message;
  };

  for (const rpc::WorkerId rank : ranks) {
    Failure refused;
    {
      const std::lock_guard lock(mutex_);
      // If it came back, it would have missed commands.
      if (const auto found = lost_.find(rank); found != lost_.end()) refused = PeerLost(found->second);
    }
    Future<rpc::Message> answer;
    if (!refused)
      refused = attempt(ErrorKind::kInvalidArgument,
                        [&] { answer = agent_.call(rank, message_for(rank), {.lane = stream + 1}).result; });
    if (refused) {
      LockingPromise<rpc::Message> unsent(agent_);
      unsent.fail(*refused);
      answer = unsent.future();
    }
    detail::FutureAccess::relay(answer,
                                [self = shared_from_this(), batch, rank](const Future<rpc::Message>& done) {
                                  self->on_answer(*batch, rank, done);
                                });
  }
}

void Controller::on_answer(Batch& batch, rpc::WorkerId rank, const Future<rpc::Message>& answer) {
  std::map<std::uint64_t, std::string> faults;
  const Failure lost = attempt(ErrorKind::kInvalidArgument, [&] {
    for (WireReader in(std::as_bytes(std::span(answer.get().payload))); !in.rest().empty();) {
      const auto command = in.get<std::uint64_t>();
      faults[command] = in.get_text();
    }
  });
  std::vector<std::pair<LockingPromise<const FaultPtr>, FaultPtr>> verdicts;
  std::vector<LockingPromise<void>> sleepers;
  {
    const std::lock_guard lock(mutex_);
    if (lost) lost_.emplace(rank, lost->what());
    if (--batch.unanswered == 0) upload_bytes_ -= batch.upload_bytes;
    std::vector<History::EntryPtr> settled;
    for (Part& part : batch.parts) {
      if (!part.place->ranks.coordinates(rank)) continue;
      for (std::size_t index = 0; (lost || !faults.empty()) && index < part.entries.size(); ++index) {
        History::Entry& entry = *part.entries[index];
        if (!lost && !faults.contains(entry.command)) continue;
        entry.inputs_sound = false;
        if (!lost && faults[entry.command].empty()) continue;
        History::fail(entry, rank, lost ? lost_[rank] : faults[entry.command], lost.has_value());
        if (!closed_ && (!first_fault_ || entry.fault->command < first_fault_->command))
          first_fault_ = entry.fault;
      }
      if (--part.unanswered > 0) continue;
      for (const History::EntryPtr& entry : std::exchange(part.entries, {}))
        history_.complete(entry, settled);
    }
    for (const History::EntryPtr& entry : settled)
      verdicts.emplace_back(std::move(watchers_.extract(entry->command).mapped()), entry->fault);
    sleepers.swap(sleepers_);
  }
  for (auto& [promise, fault] : verdicts) promise.succeed(fault);
  for (LockingPromise<void>& sleeper : sleepers) sleeper.succeed();
}

bool Controller::wait_until_at_most(std::size_t unsettled, Timeout timeout, InterruptCheck check) {
  const Clock::time_point began = Clock::now();
  for (;;) {
    flush();
    Future<void> answered;
    {
      const std::lock_guard lock(mutex_);
      if (history_.unsettled() <= unsettled && upload_bytes_ <= kMostUploadBytes) return true;
      answered = sleepers_.emplace_back(agent_).future();
    }
    if (!timeout) {
      answered.wait(check);
    } else if (!answered.wait_for(*timeout - (Clock::now() - began), check)) {
      return false;
    }
  }
}

void Controller::make_room(InterruptCheck check) { wait_until_at_most(kMostUnsettled, {}, check); }

bool Controller::drain(Timeout timeout, InterruptCheck check) {
  return wait_until_at_most(0, timeout, check);
}

FaultPtr Controller::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  return first_fault_;
}

}  // namespace tensorway::mesh
