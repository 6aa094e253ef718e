#include <fmt/format.h>

#include "one_sided/region.h"
#include "tensorway/detail/handle.h"

namespace tensorway::detail {

std::shared_ptr<Region> Regions::expose(std::vector<Buffer> buffers, Access access) {
  Envelope{{}, buffers}.check();
  const std::shared_ptr<StreamEvents> stream_events = context_.record_stream_events(buffers);
  auto region = std::make_shared<Region>(context_.shared_from_this(), std::move(buffers), access);
  {
    const std::lock_guard once(listening_);
    if (url_.empty()) url_ = context_.listen(context_.url_beside_first_listener(), shared_from_this())->url();
    region->handle = fmt::format("{}#{:02x}", context_.without_wildcard(url_), fmt::join(region->token, ""));
  }

  Engine& engine = context_.engine();
  const Engine::Lock lock(engine);
  if (context_.closed()) throw Closed("the context is closed");
  regions_.emplace(region->token, region);
  region->ready = context_.ready();
  if (!stream_events) return region;
  Promise<void> ready(engine);
  region->ready = ready.future();
  const auto over = [&engine, stream_events, region] {
    if (stream_events->reached()) return true;
    const Engine::Lock state(engine);
    return region->revoked();
  };
  engine.watch(over, [ready = std::move(ready)](const Failure& failure) mutable { ready.settle(failure); });
  return region;
}

std::shared_ptr<Region> Regions::find(const Nonce& token) const {
  const auto found = regions_.find(token);
  return found == regions_.end() ? nullptr : found->second;
}

Future<void> Regions::revoke(const std::shared_ptr<Region>& region) {
  context_.engine().dispose(region);
  Future<void> revoked = region->revoke();
  regions_.erase(region->token);
  return revoked;
}

void Regions::on_listener_closed() {
  while (!regions_.empty()) revoke(std::shared_ptr(regions_.begin()->second));
}

}  // namespace tensorway::detail

namespace tensorway {

Exposure Context::expose(std::vector<Buffer> buffers, Access access) {
  detail::ContextCore& core = detail::alive(core_);
  std::shared_ptr<detail::Regions> regions;
  {
    const Engine::Lock lock(core.engine());
    if (!core.regions) core.regions = std::make_shared<detail::Regions>(core);
    regions = core.regions;
  }
  return Exposure(regions->expose(std::move(buffers), access));
}

Exposure::Exposure(std::shared_ptr<detail::Region> region) : region_(std::move(region)) {}

Exposure::Exposure(Exposure&& other) noexcept = default;

Exposure& Exposure::operator=(Exposure&& other) noexcept {
  Exposure taken(std::move(other));
  std::swap(region_, taken.region_);
  return *this;
}

Exposure::~Exposure() {
  if (region_ && !region_->context->engine().inherited()) revoke();
}

const std::string& Exposure::handle() const { return detail::alive(region_).handle; }

Future<Notice> Exposure::next_notice(Timeout timeout) {
  const Engine::Lock lock(detail::alive(region_).context->engine());
  return region_->next_notice(timeout);
}

Future<void> Exposure::revoke() {
  const Engine::Lock lock(detail::alive(region_).context->engine());
  return region_->context->regions->revoke(region_);
}

}  // namespace tensorway
