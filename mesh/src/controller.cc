#include "tensorway/mesh/controller.h"

#include <algorithm>

#include "tensorway/backend/attempt.h"

namespace tensorway::mesh {
namespace {

using rpc::detail::LockingPromise;

/// A batch leaves at a fetch, at this size or after this time. `batch_scale` multiplies both limits.
constexpr std::size_t kFullBatchBytes = std::size_t{64} << 10;
constexpr Clock::duration kBatchDelay = std::chrono::milliseconds(2);
/// How far the controller may be ahead of its workers, which bounds its memory and theirs.
constexpr std::size_t kMaxUnsettled = 32'768;
constexpr std::size_t kMaxUploadBytes = std::size_t{256} << 20;

const Effects kNoEffects;

/// A batch costs the controller a message for each host. So while many hosts still have work, batches grow
/// in proportion: one more multiple of the limits for every four hosts, up to eight.
int batch_scale(const Router& router) {
  return static_cast<int>(std::clamp<std::size_t>(router.busy_hosts() / 4, 1, 8));
}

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
    const Clock::duration delay = kBatchDelay * batch_scale(controller_.router_);
    lock_.unlock();
    controller_.agent_.after(delay, [weak = controller_.weak_from_this()] {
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

std::shared_ptr<Controller> Controller::create(rpc::Agent& agent, Warn warn) {
  std::shared_ptr<Controller> controller(new Controller(agent.borrow(), std::move(warn)));
  agent.handle_one_way(
      rpc::MessageType::MESH_PROGRESS,
      [weak = std::weak_ptr(controller)](const rpc::Message& message, const rpc::WorkerInfo& /*relay*/) {
        if (const std::shared_ptr<Controller> self = weak.lock()) self->on_answer(read_answer(message));
      });
  return controller;
}

void Controller::add_host(std::uint32_t count) {
  const std::lock_guard lock(mutex_);
  router_.add_host(count);
}

MeshHandle Controller::make_mesh(NDSlice ranks, std::size_t id) {
  const std::lock_guard lock(mutex_);
  RanksByHost hosts = router_.ranks_by_host(ranks);
  return {shared_from_this(), std::move(ranks), std::move(hosts), id};
}

Controller::Part& Controller::select(StreamId stream, const MeshPtr& mesh) {
  std::shared_ptr<Batch>& batch = unsent_[stream];
  if (!batch) {
    batch = std::make_shared<Batch>();
    batch->full_bytes = kFullBatchBytes * batch_scale(router_);
  }
  if (batch->commands->bytes().size() >= batch->full_bytes || history_.unsettled() > kMaxUnsettled)
    needs_flush_ = true;
  std::vector<Part>& parts = batch->parts;
  if (parts.empty() || parts[batch->selected].mesh != mesh) {
    batch->selected = std::ranges::find(parts, mesh, &Part::mesh) - parts.begin();
    if (batch->selected == parts.size()) parts.push_back({mesh});
    Command{.argument = write_slice(mesh->ranks).bytes()}.write(*batch->commands, kNoEffects);
  }
  return parts[batch->selected];
}

void Controller::append_untracked(const AliasGroup& aliases, StreamId stream, const Command& command) {
  select(stream, aliases.mesh);
  command.write(*unsent_[stream]->commands, kNoEffects);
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
  std::size_t bytes = spec.argument.size();
  for (std::size_t index = 0; index < shards.size(); ++index) {
    const Shard* shard = shards[index];
    command.inputs.push_back(shard != nullptr ? shard->id : kConstant | batch.constants.size());
    if (shard == nullptr) {
      batch.constants.push_back(
          {spec.inputs[index], spec.receivers.empty() ? spec.mesh : spec.receivers[index]});
      bytes += spec.inputs[index].nbytes();
      continue;
    }
    History::depend(entry, shard->producer);
    History::depend(entry, *shard->aliases->last_write);
  }
  command.write(*batch.commands, spec.effects);
  batch.upload_bytes += bytes;
  upload_bytes_ += bytes;
  if (upload_bytes_ > kMaxUploadBytes) needs_flush_ = true;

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

Future<const FinalStatus> Controller::watch(const CommandSpec& spec) {
  LockingPromise<const FinalStatus> promise(agent_);
  Future<const FinalStatus> future = promise.future();
  Shards outputs;
  const BatchLock lock(*this);
  lock.require_open();
  const History::EntryPtr entry = append(spec, outputs);
  record_borrow_uses(spec);
  entry->watched = true;
  watchers_.emplace(entry->command, Watcher{std::move(promise)});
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

struct Controller::Deferred {
  std::vector<std::pair<BatchHeader, std::shared_ptr<Batch>>> sends;
  std::vector<Watcher> settled;
  std::vector<LockingPromise<void>> waiters;
  /// Destroying a batch's tensors may need the GIL.
  std::vector<std::shared_ptr<Batch>> finished;
};

void Controller::record_fault(History::Entry& entry, std::uint32_t rank, const std::string& text, bool lost) {
  entry.inputs_valid = false;
  History::fail(entry, rank, text, lost);
  if (!closed_ && (!first_fault_ || entry.fault->command < first_fault_->command)) first_fault_ = entry.fault;
}

void Controller::record_reports(const Answer& answer, RankMask fresh) {
  for (const auto& [report, mask] : answer.reports) {
    const RankSet ranks{answer.ranks.host, mask & fresh};
    if (ranks.mask == 0) continue;
    if (report.kind == Report::Kind::kValue) {
      if (const auto found = watchers_.find(report.command); found != watchers_.end())
        found->second.outcome.values[report.data].push_back(ranks);
      continue;
    }
    for (const Part& part : unanswered_.at(answer.batch)->parts) {
      const auto found = std::ranges::lower_bound(part.entries, report.command, {}, &History::Entry::command);
      if (found == part.entries.end() || (*found)->command != report.command) continue;
      (*found)->inputs_valid = false;
      if (report.kind == Report::Kind::kError) record_fault(**found, ranks.lowest(), report.data, false);
    }
  }
}

void Controller::apply(Router::Actions& actions, Deferred& deferred) {
  const auto entries_of = [this](const Router::Part& part) -> auto& {
    return unanswered_.at(part.batch)->parts[part.mesh].entries;
  };
  for (const auto& [part, rank] : actions.losses) {
    for (const History::EntryPtr& entry : entries_of(part)) record_fault(*entry, rank, lost_.at(rank), true);
  }
  std::vector<History::EntryPtr> settled;
  for (const Router::Part& part : actions.completed) {
    for (const History::EntryPtr& entry : std::exchange(entries_of(part), {}))
      history_.complete(entry, settled);
  }
  for (const History::EntryPtr& entry : settled) {
    Watcher& watcher = deferred.settled.emplace_back(std::move(watchers_.extract(entry->command).mapped()));
    watcher.outcome.fault = entry->fault;
  }
  for (const BatchId batch : actions.finished) {
    deferred.finished.push_back(std::move(unanswered_.extract(batch).mapped()));
    upload_bytes_ -= deferred.finished.back()->upload_bytes;
  }
  for (BatchHeader& header : actions.sends) {
    const std::shared_ptr<Batch>& batch = unanswered_.at(header.batch);
    deferred.sends.emplace_back(std::move(header), batch);
  }
  if (!actions.completed.empty()) deferred.waiters.swap(waiters_);
}

template <typename Change>
// NOLINTNEXTLINE(misc-no-recursion): each level has lost another rank, or given up another relay
void Controller::update_router(Change change) {
  Router::Actions actions;
  Deferred deferred;
  {
    const std::lock_guard lock(mutex_);
    change(actions);
    apply(actions, deferred);
  }
  for (Watcher& watcher : deferred.settled) watcher.promise.succeed(std::move(watcher.outcome));
  for (LockingPromise<void>& waiter : deferred.waiters) waiter.succeed();
  for (auto& [header, batch] : deferred.sends) {
    const Bytes commands = batch->commands->bytes();
    BatchContents contents{{const_cast<std::byte*>(commands.data()), commands.size(), batch->commands}, {}};
    for (const auto& [tensor, receivers] : batch->constants) {
      contents.constants.push_back(tensor);
      header.constants.push_back(mask_on(receivers->hosts, header.targets.host));
    }
    const Future<rpc::Message> response = send_batch(agent_, header, contents);
    // An agent that has shut down fails the call at once, and may have no thread left for a callback.
    if (response.done()) {
      on_response(header.batch, header.targets, response);
      continue;
    }
    detail::FutureAccess::continue_with(
        response, [self = shared_from_this(), id = header.batch, targets = header.targets](
                      const Future<rpc::Message>& done) { self->on_response(id, targets, done); });
  }
  for (const std::string& warning : actions.warnings) warn_(warning);
}

void Controller::flush() {
  update_router([this](Router::Actions& actions) {
    needs_flush_ = false;
    for (auto& [stream, batch] : std::exchange(unsent_, {})) {
      std::vector<const RanksByHost*> meshes;
      for (const Part& part : batch->parts) meshes.push_back(&part.mesh->hosts);
      unanswered_.emplace(router_.route(stream, meshes, actions), std::move(batch));
    }
  });
}

// NOLINTNEXTLINE(misc-no-recursion): see `update_router`
void Controller::on_response(BatchId batch, RankSet targets, const Future<rpc::Message>& response) {
  Answer answer;
  const Failure failure = attempt(ErrorKind::kInvalidArgument, [&] { answer = read_answer(response.get()); });
  if (!failure) return on_answer(answer);
  if (std::has_single_bit(targets.mask) && failure->kind() == ErrorKind::kOverloaded) {
    // The agent's own threads may not wait for room in a queue. The rank restores the batches' order.
    return agent_.after(kBatchDelay, [weak = weak_from_this(), batch, targets] {
      if (const std::shared_ptr<Controller> self = weak.lock())
        self->update_router([&](Router::Actions& actions) { self->router_.resend(batch, targets, actions); });
    });
  }
  if (std::has_single_bit(targets.mask) || failure->kind() == ErrorKind::kPeerLost)
    return on_rank_lost(targets.lowest(), failure->what());
  update_router([&](Router::Actions& actions) {
    router_.on_relay_failed(batch, targets.host, failure->what(), actions);
  });
}

// NOLINTNEXTLINE(misc-no-recursion): see `update_router`
void Controller::on_answer(const Answer& answer) {
  update_router([&](Router::Actions& actions) {
    record_reports(answer, router_.on_answer(answer.batch, answer.ranks, actions));
  });
}

// NOLINTNEXTLINE(misc-no-recursion): see `update_router`
void Controller::on_rank_lost(std::uint32_t rank, const std::string& reason) {
  update_router([&](Router::Actions& actions) {
    router_.on_rank_lost(rank, actions);
    lost_.emplace(rank, reason);
  });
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
