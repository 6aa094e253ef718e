#include "stream_channel.h"
#include "tensorway/channels.h"

namespace tensorway::channels {
namespace {

/// Bytes that may be sent early: enough for 2 GB/s at a round trip of 2 ms. Both ends must agree on it.
constexpr std::size_t kWindow = std::size_t{4} << 20;

/// A second connection of whichever transport carries control, so it works wherever the pipe does.
class Basic final : public ChannelFactory {
 public:
  [[nodiscard]] std::string_view name() const override { return "basic"; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] Failure diagnose(const Config& /*config*/) const override { return std::nullopt; }
  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return std::make_shared<StreamChannel>(host, "", kWindow);
  }
};

}  // namespace

std::shared_ptr<const ChannelFactory> basic() { return std::make_shared<Basic>(); }

}  // namespace tensorway::channels
