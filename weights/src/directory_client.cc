#include "tensorway/weights/directory_client.h"

namespace tensorway::weights {

void DirectoryClient::State::raise_if_refused() const {
  if (failure &&
      (failure->kind() == ErrorKind::kInvalidArgument || failure->kind() == ErrorKind::kInvalidMessage))
    failure->raise();
  if (!status.conflict.empty()) throw InvalidArgument(status.conflict);
}

DirectoryClient::DirectoryClient(Context& context, std::string url, Hooks hooks)
    : context_(context), url_(std::move(url)), hooks_(std::move(hooks)) {
  thread_ = std::thread([this, first = std::make_shared<Connection>(context_, url_)]() mutable {
    keep_connected(std::move(first));
  });
}

DirectoryClient::~DirectoryClient() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    if (connection_) connection_->pipe().close();
  }
  changed_.notify_all();
  thread_.join();
}

void DirectoryClient::report(const std::function<void(Report&)>& change) {
  const std::lock_guard lock(mutex_);
  change(report_);
  send_report();
}

void DirectoryClient::synchronize(Timeout patience, const StopCheck& check) {
  const Clock::time_point began = Clock::now();
  std::unique_lock lock(mutex_);
  if (patience && silent_) return;
  const std::uint64_t serial = ++report_.serial;
  send_report();
  changed_.notify_all();
  while (!changed_.wait_for(lock, kCheckInterval, [&] { return settled_ >= serial; })) {
    if (patience && Clock::now() - began >= *patience) {
      silent_ = true;
      return;
    }
    lock.unlock();
    check();
    lock.lock();
  }
}

DirectoryClient::State DirectoryClient::state() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

void DirectoryClient::wait_for_change(std::uint64_t generation) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kCheckInterval, [&] { return state_.generation != generation; });
}

void DirectoryClient::send_report() {
  if (connection_) connection_->send(report_);
}

void DirectoryClient::keep_connected(std::shared_ptr<Connection> connection) {
  constexpr std::chrono::milliseconds kRedialInterval{200};
  // A failure settles only the reports that were made before its connection was dialled.
  for (std::uint64_t serial = 0;;) {
    Failure failure;
    const Clock::time_point dialled = Clock::now();
    try {
      follow(connection ? std::move(connection) : std::make_shared<Connection>(context_, url_));
    } catch (const Error& error) {
      failure = error;
    }
    if (hooks_.on_lost) hooks_.on_lost();
    std::unique_lock lock(mutex_);
    connection_.reset();
    state_ = {{}, failure, state_.generation + 1};
    settled_ = std::max(settled_, serial);
    // A refusal is an answer too.
    if (Clock::now() - dialled < kRedialInterval) silent_ = false;
    changed_.notify_all();
    changed_.wait_for(lock, kRedialInterval, [&] { return closed_ || report_.serial > settled_; });
    if (closed_) return;
    serial = report_.serial;
  }
}

void DirectoryClient::follow(const std::shared_ptr<Connection>& connection) {
  {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    connection_ = connection;
    if (hooks_.on_connect) hooks_.on_connect(*connection, last_run_);
    send_report();
  }
  for (;;) {
    const std::optional<Message> message = connection->poll(std::chrono::hours(1));
    if (!message) continue;
    const auto status = message->as<Status>();
    {
      const std::lock_guard lock(mutex_);
      settled_ = std::max(settled_, status.serial);
      silent_ = false;
      last_run_ = status.run;
      state_ = {status, {}, state_.generation + 1};
    }
    changed_.notify_all();
    if (status.is_last != 0 && hooks_.on_last_version) hooks_.on_last_version(status.run);
  }
}

}  // namespace tensorway::weights
