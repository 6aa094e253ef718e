// How the end that has exposed its memory serves a peer.

#include <fmt/format.h>

#include "one_sided/region.h"
#include "tensorway/backend/attempt.h"
#include "tensorway/detail/storage_hold.h"

namespace tensorway::detail {
namespace one_sided {
namespace {

Closed unknown_handle() { return Closed("the handle is unknown to its owner, or has been revoked"); }

/// The owner's end of one peer's pipe. Owned by the progress lock.
class Guest final : public PipeEnd::Sink, public std::enable_shared_from_this<Guest> {
 public:
  Guest(std::shared_ptr<ContextCore> context, std::shared_ptr<PipeEnd> pipe)
      : context_(std::move(context)), engine_(context_->engine()), pipe_(std::move(pipe)) {}

 private:
  struct Plan {
    std::shared_ptr<Region> region;
    Direction direction;
    /// Without owners: the region has those for as long as a transfer is under way.
    std::shared_ptr<const Landing> memory;
    /// The numbers of the region's buffers that it reads or writes.
    std::shared_ptr<const std::set<std::size_t>> touched;

    /// Not after a revocation has ended.
    [[nodiscard]] Failure check_storages() const {
      const auto moved = [this](std::size_t index) {
        return storage_has_moved(region->buffers[index].owner);
      };
      return std::ranges::any_of(*touched, moved) ? Failure(storage_moved()) : std::nullopt;
    }
  };

  static constexpr std::size_t kMostPreparedPieces = std::size_t{1} << 22;

  void on_open(PipeEnd& /*pipe*/) override {}

  void on_closed(PipeEnd& /*pipe*/, const Error& /*reason*/) override {
    while (!plans_.empty()) forget(plans_.begin()->first);
    while (!unconfirmed_.empty()) confirm(unconfirmed_.begin()->first, false);
  }

  void on_message(PipeEnd& /*pipe*/, std::shared_ptr<Incoming> incoming) override {
    WireReader in(incoming->metadata);
    const auto note = in.get<Note>();
    if (note.verb == Verb::kPrepare) return prepare(incoming, note, in);
    if (note.verb == Verb::kForget || note.verb == Verb::kDone || note.verb == Verb::kFailed) {
      drop(incoming);
      return note.verb == Verb::kForget ? forget(note.transfer)
                                        : confirm(note.request, note.verb == Verb::kDone);
    }
    const auto plan = plans_.find(note.transfer);
    if (plan == plans_.end() || unconfirmed_.contains(note.request) ||
        note.verb != (plan->second.direction == Direction::kGet ? Verb::kGet : Verb::kPut) ||
        in.rest().size() > kMaxNoticeBytes ||
        misfit(incoming->buffers,
               std::span(plan->second.memory->targets)
                   .first(note.verb == Verb::kGet ? 0 : plan->second.memory->targets.size()))) {
      throw InvalidMessage("it posts a transfer that it has not prepared");
    }
    post(incoming, note, Plan(plan->second), std::string(chars_of(in.rest())));
  }

  void drop(const std::shared_ptr<Incoming>& incoming) {
    pipe_->discard(incoming);
    pipe_->return_credit(*incoming);
  }

  void refuse(const std::shared_ptr<Incoming>& incoming, const Note& note, const Error& reason) {
    drop(incoming);
    answer(note, reason);
  }

  Operation<void> answer(const Note& asked, const Failure& failure, std::span<const Buffer> buffers = {}) {
    WireWriter out;
    out.put(Note{failure ? Verb::kFailed : Verb::kDone, 0, asked.request, 0, owner_time()});
    if (failure)
      out.put(failure->kind()).put_text(std::string_view(failure->what()).substr(0, kMaxNoticeBytes));
    Operation<void> sent = pipe_->send({out.bytes(), buffers, kNoLane, Traffic::kReply}, {}, {});
    // It is over a limit, so the peer will hear nothing of it.
    if (sent.result.done() && sent.result.failure()) pipe_->close(*sent.result.failure());
    return sent;
  }

  void prepare(const std::shared_ptr<Incoming>& incoming, const Note& note, WireReader& in) {
    const std::shared_ptr<Region> region = context_->regions->find(in.get<Nonce>());
    const auto direction = in.get<Direction>();
    if (direction > Direction::kPut) throw InvalidMessage("a transfer has an unknown direction");
    engine_.dispose(region);
    if (!region) return refuse(incoming, note, unknown_handle());
    const std::size_t most = context_->config().max_buffers;
    if (!incoming->buffers.empty() && incoming->buffers[0].size / sizeof(Stretch) > most) {
      return refuse(incoming, note,
                    InvalidMessage(fmt::format("a transfer may have {} pieces (max_buffers)", most)));
    }
    const auto check = [self = shared_from_this(), incoming, note, region, direction](
                           std::span<const Stretch> landed, const Failure& lost) {
      const Future<void> ready = region->ready;
      self->engine_.defer([=, stretches = std::vector(landed.begin(), landed.end())]() mutable {
        FutureAccess::on_unlock(ready, [=, stretches = std::move(stretches)](const Future<void>& /*done*/) {
          const Engine::Lock lock(self->engine_);
          self->pipe_->return_credit(*incoming);
          Failure failure = lost ? lost : ready.failure();
          if (!failure)
            failure = attempt(ErrorKind::kInvalidArgument,
                              [&] { self->add_plan(note, region, direction, stretches); });
          if (failure) self->answer(note, failure);
        });
      });
    };
    land_items<Stretch>(engine_, pipe_, incoming, most, check);
  }

  void add_plan(const Note& note, const std::shared_ptr<Region>& region, Direction direction,
                std::span<const Stretch> stretches) {
    if (region->revoked()) throw unknown_handle();
    if (direction == Direction::kPut && region->access != Access::kReadWrite)
      throw InvalidArgument("the exposure is read-only");
    if (pieces_ + stretches.size() + plans_.size() >= kMostPreparedPieces)
      throw Overloaded(
          fmt::format("one peer's prepared transfers may have {} pieces in all", kMostPreparedPieces));
    auto memory = std::make_shared<Landing>();
    auto touched = std::make_shared<std::set<std::size_t>>();
    std::vector<Device> devices;
    for (const Stretch& stretch : stretches) {
      const std::size_t piece = devices.size();
      if (stretch.buffer >= region->buffers.size()) {
        throw InvalidArgument(fmt::format("piece {} is in buffer {}, but {} are exposed", piece,
                                          stretch.buffer, region->buffers.size()));
      }
      const Buffer& whole = region->buffers[stretch.buffer];
      if (stretch.offset > whole.size || stretch.size > whole.size - stretch.offset) {
        throw InvalidArgument(
            fmt::format("piece {} is out of bounds: it has {} bytes from offset {}, and buffer {} has {}",
                        piece, stretch.size, stretch.offset, stretch.buffer, whole.size));
      }
      memory->targets.push_back(
          {whole.bytes().data() + stretch.offset, stretch.size, {}, whole.device, {}, stretch.device});
      touched->insert(stretch.buffer);
      devices.push_back(whole.device);
    }
    const std::array<std::byte, sizeof(Note) + kMaxNoticeBytes> longest{};
    const Envelope trial{longest, memory->targets};
    trial.check();
    trial.check_limits(context_->config());
    // A region keeps its buffers for as long as a transfer is under way.
    memory->on_written = [&buffers = region->buffers, touched] {
      for (const std::size_t index : *touched) note_write(buffers[index].owner);
    };
    Plan plan{region, direction, std::move(memory), std::move(touched)};
    if (const Failure moved = plan.check_storages()) moved->raise();
    if (plans_.emplace(note.request, std::move(plan)).second) pieces_ += stretches.size();
    const Buffer list = buffer_of(std::move(devices));
    answer(note, std::nullopt, {&list, 1});
  }

  void forget(std::uint64_t transfer) {
    const auto node = plans_.extract(transfer);
    if (node.empty()) return;
    pieces_ -= node.mapped().memory->targets.size();
    engine_.dispose(std::move(node.mapped().region));
  }

  /// The credit goes back at the end, which bounds a peer's transfers under way.
  void post(const std::shared_ptr<Incoming>& incoming, const Note& note, const Plan& plan,
            const std::string& notice) {
    engine_.dispose(plan.region);
    if (const Failure moved = plan.region->revoked() ? std::nullopt : plan.check_storages())
      return refuse(incoming, note, *moved);
    if (note.verb == Verb::kPut && owner_time() >= note.time) {
      drop(incoming);
      const Note late{Verb::kLate, 0, note.request, 0, owner_time()};
      return void(pipe_->send({bytes_of(late), {}, kNoLane, Traffic::kReply}, {}, {}));
    }
    if (const Failure refused =
            attempt(ErrorKind::kInvalidArgument, [&] { plan.region->begin(pipe_, !notice.empty()); }))
      return refuse(incoming, note, *refused);
    if (!notice.empty()) unconfirmed_.emplace(note.request, std::pair(plan.region, notice));
    const auto end = [self = shared_from_this(), incoming, region = plan.region] {
      self->pipe_->return_credit(*incoming);
      region->end(self->pipe_);
    };
    if (note.verb == Verb::kPut) {
      plan.memory->on_written();
      Engine::TimerId deadline;
      if (note.deadline != OwnerTime::max()) {
        // The landing holds both until it cancels this.
        deadline = engine_.start_timer(std::max(note.deadline, note.time) - owner_time(), [this, incoming] {
          pipe_->stop_receiving(incoming, TimedOut("the put's time-out has passed"));
        });
      }
      return land(engine_, pipe_, incoming, plan.memory,
                  [this, note, plan, deadline, end](const Failure& lost) mutable {
                    engine_.cancel_timer(deadline);
                    const Failure failure = lost ? lost : plan.check_storages();
                    confirm(note.request, !failure);
                    end();
                    answer(note, failure);
                  });
    }
    engine_.defer([&engine = engine_, sent = answer(note, std::nullopt, plan.memory->targets), end] {
      FutureAccess::on_unlock(sent.released, [&engine, end](const Future<void>& /*done*/) {
        const Engine::Lock lock(engine);
        end();
      });
    });
  }

  void confirm(std::uint64_t request, bool landed) {
    const auto node = unconfirmed_.extract(request);
    if (node.empty()) return;
    auto& [region, notice] = node.mapped();
    region->notify(pipe_, landed ? std::move(notice) : "");
    engine_.dispose(std::move(region));
  }

  const std::shared_ptr<ContextCore> context_;
  Engine& engine_;
  const std::shared_ptr<PipeEnd> pipe_;
  std::map<std::uint64_t, Plan> plans_;
  std::size_t pieces_ = 0;
  /// The notices of transfers that have yet to land, by request.
  std::map<std::uint64_t, std::pair<std::shared_ptr<Region>, std::string>> unconfirmed_;
};

}  // namespace
}  // namespace one_sided

std::shared_ptr<PipeEnd::Sink> Regions::on_pipe(std::shared_ptr<PipeEnd> pipe) {
  return std::make_shared<one_sided::Guest>(context_.shared_from_this(), std::move(pipe));
}

}  // namespace tensorway::detail
