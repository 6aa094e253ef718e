#include "tensorway/mesh/controller.h"

#include <ATen/EmptyTensor.h>

#include <set>

#include "tensorway/backend/attempt.h"
#include "tensorway/torch/tensors.h"

namespace tensorway::mesh {
namespace {

using rpc::detail::LockingPromise;

constexpr std::size_t kFullBatchBytes = std::size_t{64} << 10;
/// How long a batch that is not full collects commands, if nothing is fetched.
constexpr Clock::duration kBatchDelay = std::chrono::milliseconds(2);
/// How far the controller may be ahead of its workers, which bounds its memory and theirs.
constexpr std::size_t kMaxUnsettled = 32'768;
constexpr std::size_t kMaxUploadBytes = std::size_t{256} << 20;

const Effects kNoEffects;

void check_access(const AliasGroup& aliases, bool writes, std::size_t input) {
  if (aliases.mutably_borrowed)
    throw BorrowConflict(input, "it is borrowed mutably, so only the borrow has access");
  if (writes && aliases.shared_borrows > 0)
    throw BorrowConflict(input, "it is borrowed, so nobody may write to it");
  if (writes && !aliases.writable) throw BorrowConflict(input, "it is a borrow that is not mutable");
}

}  // namespace

AliasGroup::~AliasGroup() {
  if (owner) mesh->controller->drop(*this);
}

Shard::~Shard() { aliases->mesh->controller->release(*this); }

class Controller::BatchLock {
 public:
  explicit BatchLock(Controller& controller) : controller_(controller), lock_(controller.mutex_) {}
  BatchLock(const BatchLock&) = delete;
  BatchLock& operator=(const BatchLock&) = delete;

  ~BatchLock() {
    if (controller_.unsent_.empty() || controller_.closed_ || std::exchange(controller_.timer_set_, true))
      return;
    lock_.unlock();
    controller_.agent_.after(kBatchDelay, [weak = controller_.weak_from_this()] {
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

Controller::Part& Controller::select(StreamId stream, const MeshPtr& mesh) {
  std::shared_ptr<Batch>& batch = unsent_[stream];
  if (!batch) (batch = std::make_shared<Batch>())->bytes.put(stream);
  if (batch->bytes.bytes().size() >= kFullBatchBytes || history_.unsettled() > kMaxUnsettled)
    needs_flush_ = true;
  if (batch->selected == nullptr || batch->selected->mesh != mesh) {
    const auto found = std::ranges::find(batch->parts, mesh, &Part::mesh);
    batch->selected = found != batch->parts.end() ? &*found : &batch->parts.emplace_back(Part{mesh});
    Command{.argument = write_slice(mesh->ranks).bytes()}.write(batch->bytes, kNoEffects);
  }
  return *batch->selected;
}

void Controller::append_untracked(const AliasGroup& aliases, StreamId stream, const Command& command) {
  select(stream, aliases.mesh);
  command.write(unsent_[stream]->bytes, kNoEffects);
}

ShardPtr Controller::add_shard(std::shared_ptr<AliasGroup> aliases, History::EntryPtr producer) {
  auto shard = c10::make_intrusive<Shard>();
  shard->id = ++last_id_;
  shard->membership = aliases->members.insert(aliases->members.end(), shard->id);
  shard->aliases = std::move(aliases);
  shard->producer = std::move(producer);
  return shard;
}

History::EntryPtr Controller::append(const CommandSpec& spec, Shards& outputs) {
  c10::SmallVector<Shard*, 4> shards;
  for (const at::Tensor& input : spec.inputs) {
    if (const Shard* shard = shards.emplace_back(Shard::of(input)))
      check_access(*shard->aliases, false, shards.size() - 1);
  }
  for (const std::uint32_t input : spec.effects.mutated) check_access(*shards[input]->aliases, true, input);

  Part& part = select(spec.stream, spec.mesh);
  Batch& batch = *unsent_[spec.stream];
  History::EntryPtr entry = part.entries.emplace_back(history_.add(spec.call_site));
  Command command{spec.kind, entry->command, {}, last_id_ + 1, spec.argument, spec.seed};
  for (std::size_t index = 0; index < shards.size(); ++index) {
    const Shard* shard = shards[index];
    command.inputs.push_back(shard != nullptr ? shard->id : kConstant | batch.constants.size());
    if (shard == nullptr) {
      batch.constants.push_back(
          {spec.inputs[index], spec.receivers.empty() ? spec.mesh->ranks : spec.receivers[index]});
      batch.upload_bytes += spec.inputs[index].nbytes();
      upload_bytes_ += spec.inputs[index].nbytes();
      if (upload_bytes_ > kMaxUploadBytes) needs_flush_ = true;
      continue;
    }
    History::depend(entry, shard->producer);
    History::depend(entry, *shard->aliases->last_write);
  }
  command.write(batch.bytes, spec.effects);

  for (const std::uint32_t input : spec.effects.mutated) *shards[input]->aliases->last_write = entry;
  for (const Effects::Output& output : spec.effects.outputs) {
    if (output.base <= Effects::kIgnored) {
      shards.push_back(nullptr);
      continue;
    }
    std::shared_ptr<AliasGroup> aliases =
        output.base == Effects::kNewStorage
            ? std::shared_ptr<AliasGroup>(new AliasGroup{spec.mesh, spec.stream})
            : shards[output.base]->aliases;
    shards.push_back(outputs.emplace_back(add_shard(std::move(aliases), entry)).get());
  }
  return entry;
}

void Controller::record_borrow_use(AliasGroup& aliases) {
  if (aliases.owner)
    append_untracked(aliases, aliases.stream,
                     {.kind = CommandKind::kRecordBorrowUse,
                      .number = ++aliases.use_count,
                      .argument = bytes_of(aliases.borrow_id)});
}

void Controller::record_borrow_uses(const CommandSpec& spec) {
  for (const at::Tensor& input : spec.inputs) {
    if (const Shard* shard = Shard::of(input)) record_borrow_use(*shard->aliases);
  }
}

Shards Controller::issue(const CommandSpec& spec) {
  Shards outputs;
  const BatchLock lock(*this);
  lock.require_open();
  append(spec, outputs);
  record_borrow_uses(spec);
  return outputs;
}

ShardPtr Controller::transfer(const CommandSpec& send, const CommandSpec& receive) {
  Shards outputs;
  const BatchLock lock(*this);
  lock.require_open();
  const History::EntryPtr sent = append(send, outputs);
  sent->inputs_valid = true;
  record_borrow_uses(send);
  History::depend(append(receive, outputs), sent);
  return outputs.front();
}

Future<const FaultPtr> Controller::watch(const CommandSpec& spec) {
  LockingPromise<const FaultPtr> promise(agent_);
  Future<const FaultPtr> future = promise.future();
  Shards outputs;
  const BatchLock lock(*this);
  lock.require_open();
  const History::EntryPtr entry = append(spec, outputs);
  record_borrow_uses(spec);
  entry->watched = true;
  watchers_.emplace(entry->command, std::move(promise));
  needs_flush_ = true;
  return future;
}

ShardPtr Controller::borrow(const Shard& source, StreamId stream, bool mutably, std::uint32_t call_site) {
  AliasGroup& owner = *source.aliases;
  const auto aliases = std::shared_ptr<AliasGroup>(new AliasGroup{owner.mesh, stream, owner.last_write});
  const BatchLock lock(*this);
  lock.require_open();
  check_access(owner, mutably, 0);
  mutably ? void(owner.mutably_borrowed = true) : void(++owner.shared_borrows);
  const History::EntryPtr entry =
      select(owner.stream, owner.mesh).entries.emplace_back(history_.add(call_site));
  History::depend(entry, source.producer);
  aliases->owner = source.aliases;
  aliases->writable = mutably;
  aliases->borrow_id = entry->command;
  ShardPtr borrowed = add_shard(aliases, entry);
  append_untracked(owner, owner.stream, {CommandKind::kStartBorrow, aliases->borrow_id, {source.id}});
  append_untracked(*aliases, stream, {CommandKind::kBindBorrow, aliases->borrow_id, {}, borrowed->id});
  // The borrow settles only when the owner's whole batch is answered, so end that batch here.
  needs_flush_ = true;
  return borrowed;
}

void Controller::end_borrow(AliasGroup& borrowed) {
  AliasGroup& owner = *borrowed.owner;
  borrowed.writable ? void(owner.mutably_borrowed = false) : void(--owner.shared_borrows);
  const std::array<std::uint64_t, 2> borrow_and_uses{borrowed.borrow_id, borrowed.use_count};
  append_untracked(owner, owner.stream,
                   {.kind = CommandKind::kEndBorrow, .argument = bytes_of(borrow_and_uses)});
  // If the owner is a borrow too, its own owner has to wait for these uses.
  record_borrow_use(owner);
}

void Controller::drop(AliasGroup& aliases) {
  if (agent_.inherited()) return;
  const BatchLock lock(*this);
  if (closed_) aliases.dropped = true;
  if (aliases.dropped) return;
  if (aliases.mutably_borrowed || aliases.shared_borrows > 0)
    throw BorrowConflict(0, "it is borrowed; drop the borrow first");
  aliases.dropped = true;
  append_untracked(aliases, aliases.stream,
                   {CommandKind::kDrop, 0, {aliases.members.begin(), aliases.members.end()}});
  if (aliases.owner) end_borrow(aliases);
}

void Controller::release(const Shard& shard) {
  if (agent_.inherited()) return;
  const BatchLock lock(*this);
  AliasGroup& aliases = *shard.aliases;
  aliases.members.erase(shard.membership);
  if (!aliases.dropped && !closed_)
    append_untracked(aliases, aliases.stream, {CommandKind::kDrop, 0, {shard.id}});
}

void Controller::flush() {
  const std::lock_guard in_order(send_mutex_);
  std::map<StreamId, std::shared_ptr<Batch>> batches;
  {
    const std::lock_guard lock(mutex_);
    batches.swap(unsent_);
    needs_flush_ = false;
  }
  for (const auto& [stream, batch] : batches) send_batch(stream, batch);
}

void Controller::send_batch(StreamId stream, const std::shared_ptr<Batch>& batch) {
  std::set<rpc::WorkerId> ranks;
  for (Part& part : batch->parts) {
    part.unanswered = part.mesh->ranks.size();
    for (std::int64_t index = 0; index < part.unanswered; ++index)
      ranks.insert(static_cast<rpc::WorkerId>(part.mesh->ranks.at(index)));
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
      // A lost rank stays lost, since it has missed commands.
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
    detail::FutureAccess::continue_with(
        answer, [self = shared_from_this(), batch, rank](const Future<rpc::Message>& done) {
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
  std::vector<std::pair<LockingPromise<const FaultPtr>, FaultPtr>> outcomes;
  std::vector<LockingPromise<void>> waiters;
  {
    const std::lock_guard lock(mutex_);
    if (lost) lost_.emplace(rank, lost->what());
    if (--batch.unanswered == 0) upload_bytes_ -= batch.upload_bytes;
    std::vector<History::EntryPtr> settled;
    for (Part& part : batch.parts) {
      if (!part.mesh->ranks.coordinates(rank)) continue;
      for (std::size_t index = 0; (lost || !faults.empty()) && index < part.entries.size(); ++index) {
        History::Entry& entry = *part.entries[index];
        if (!lost && !faults.contains(entry.command)) continue;
        entry.inputs_valid = false;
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
      outcomes.emplace_back(std::move(watchers_.extract(entry->command).mapped()), entry->fault);
    waiters.swap(waiters_);
  }
  for (auto& [promise, fault] : outcomes) promise.succeed(fault);
  for (LockingPromise<void>& waiter : waiters) waiter.succeed();
}

bool Controller::wait_until_at_most(std::size_t unsettled, Timeout timeout, InterruptCheck check) {
  const Clock::time_point began = Clock::now();
  for (;;) {
    flush();
    Future<void> answered;
    {
      const std::lock_guard lock(mutex_);
      if (history_.unsettled() <= unsettled && upload_bytes_ <= kMaxUploadBytes) return true;
      answered = waiters_.emplace_back(agent_).future();
    }
    if (!timeout) {
      answered.wait(check);
    } else if (!answered.wait_for(*timeout - (Clock::now() - began), check)) {
      return false;
    }
  }
}

void Controller::flush_and_throttle(InterruptCheck check) { wait_until_at_most(kMaxUnsettled, {}, check); }

bool Controller::drain(Timeout timeout, InterruptCheck check) {
  return wait_until_at_most(0, timeout, check);
}

FaultPtr Controller::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  return first_fault_;
}

}  // namespace tensorway::mesh
