#include "stream_channel.h"
#include "tensorway/channels.h"

namespace tensorway::channels {
namespace {

/// Fills a link of 2 GB/s for a round trip of 2 ms. A part of the protocol.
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
