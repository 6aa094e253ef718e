#include "stream_channel.h"
#include "tensorway/channels.h"

namespace tensorway::channels {
namespace {

/// A ring in shared memory, which the sender fills while the receiver empties it: two copies, on two cores.
class Shm final : public ChannelFactory {
 public:
  explicit Shm(std::shared_ptr<const Transport> transport) : transport_(std::move(transport)) {}

  [[nodiscard]] std::string_view name() const override { return "shm"; }
  [[nodiscard]] Reach reach() const override { return Reach::kHost; }
  [[nodiscard]] Failure diagnose(const Config& config) const override { return transport_->diagnose(config); }
  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    // A round trip costs less here than buffering an early segment would.
    return std::make_shared<StreamChannel>(host, std::string(transport_->name()), /*window=*/0);
  }

 private:
  std::shared_ptr<const Transport> transport_;
};

}  // namespace

std::shared_ptr<const ChannelFactory> shm(std::shared_ptr<const Transport> transport) {
  return std::make_shared<Shm>(std::move(transport));
}

}  // namespace tensorway::channels
