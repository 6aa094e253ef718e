// Channels that are `basic` with one fault each, and a transport that is `tcp` under another name.

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "tensorway/backend/channel.h"
#include "tensorway/backend/plugin.h"
#include "tensorway/tensorway.h"

namespace tensorway::test {
namespace {

[[noreturn]] void crash() {
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  std::abort();
}

class Sound : public Channel {
 public:
  explicit Sound(ChannelHost& host) : inner_(host.registry().channel("basic").create(host)) {}

  void open() override { inner_->open(); }
  void send(TransferId id, Ranges source, Completion done) override {
    inner_->send(id, source, std::move(done));
  }
  void revoke(TransferId id) override { inner_->revoke(id); }
  void recv(TransferId id, Ranges target, Completion done) override {
    inner_->recv(id, target, std::move(done));
  }
  void discard(TransferId id) override { inner_->discard(id); }
  void on_control(Bytes message) override { inner_->on_control(message); }
  void abort(const Error& reason) override { inner_->abort(reason); }

 private:
  const std::shared_ptr<Channel> inner_;
};

/// Damages the first range of each transfer of a MiB or more, so that only some cases can notice.
template <void (*Damage)(std::span<std::byte>)>
struct Damages final : Sound {
  using Sound::Sound;
  void recv(TransferId id, Ranges target, Completion done) override {
    Sound::recv(id, target, [first = target.front(), done = std::move(done)](const Failure& failure) {
      if (!failure && first.size >= std::size_t{1} << 20) Damage({first.data, first.size});
      done(failure);
    });
  }
};

void flip(std::span<std::byte> bytes) { bytes[bytes.size() / 2] ^= std::byte{0x10}; }

void swap_chunks(std::span<std::byte> bytes) {
  constexpr std::size_t kChunk = std::size_t{64} << 10;
  std::ranges::swap_ranges(bytes.subspan(kChunk, kChunk), bytes.subspan(2 * kChunk, kChunk));
}

struct CompletesTwice final : Sound {
  using Sound::Sound;
  void send(TransferId id, Ranges source, Completion done) override {
    Sound::send(id, source, [done = std::move(done)](const Failure& failure) {
      done(failure);
      done(failure);
    });
  }
};

struct NeverCompletes final : Sound {
  using Sound::Sound;
  void recv(TransferId id, Ranges target, Completion done) override {
    Sound::recv(id, target, [done = std::move(done)](const Failure& /*failure*/) {});
  }
};

struct ReleasesEarly final : Sound {
  using Sound::Sound;
  void send(TransferId id, Ranges source, Completion done) override {
    const auto kept = std::make_shared<std::vector<Range>>(source.begin(), source.end());
    Sound::send(id, *kept, [kept](const Failure& /*failure*/) {});
    done(std::nullopt);
  }
};

struct Crashes final : Sound {
  using Sound::Sound;
  void discard(TransferId /*id*/) override { crash(); }
};

/// With the progress lock, so that no deadline within the process can help.
struct Blocks final : Sound {
  using Sound::Sound;
  void discard(TransferId /*id*/) override {
    while (true) pause();
  }
};

struct Declines final : Sound {
  using Sound::Sound;
  void open() override { throw InvalidArgument("the cable is missing"); }
};

struct CannotConnect final : Sound {
  using Sound::Sound;
  void open() override { throw PeerLost("the switch does not answer"); }
};

Failure usable() { return std::nullopt; }
Failure crash_when_asked() { crash(); }

Failure refuse_rudely() {
  std::puts("a library's banner");
  std::fflush(stdout);
  return InvalidArgument("<b>&amp;\"]]>\x1b[2J\x01\xFF{}");
}

template <typename Kind, Failure (*Diagnose)() = usable>
class Factory final : public ChannelFactory {
 public:
  explicit Factory(std::string_view name) : name_(name) {}

  [[nodiscard]] std::string_view name() const override { return name_; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] Failure diagnose(const Config& /*config*/) const override { return Diagnose(); }
  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return std::make_shared<Kind>(host);
  }

 private:
  const std::string_view name_;
};

class Renamed final : public Transport {
 public:
  [[nodiscard]] std::string_view name() const override { return "renamed"; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] Failure diagnose(const Config& config) const override { return tcp().diagnose(config); }
  [[nodiscard]] std::unique_ptr<Acceptor> listen(std::string_view address,
                                                 const Config& config) const override {
    return tcp().listen(address, config);
  }
  [[nodiscard]] std::unique_ptr<Connection> connect(Engine& engine, std::string_view address,
                                                    Load load) const override {
    return tcp().connect(engine, address, load);
  }

 private:
  [[nodiscard]] const Transport& tcp() const { return builtin_.transport("tcp"); }

  const Registry builtin_ = builtin_registry();
};

void add_backends(Registry& registry) {
  registry.add(std::make_shared<Renamed>());
  registry.add(std::make_shared<Factory<Damages<flip>>>("flips"));
  registry.add(std::make_shared<Factory<Damages<swap_chunks>>>("reorders"));
  registry.add(std::make_shared<Factory<CompletesTwice>>("completes_twice"));
  registry.add(std::make_shared<Factory<NeverCompletes>>("never_completes"));
  registry.add(std::make_shared<Factory<ReleasesEarly>>("releases_early"));
  registry.add(std::make_shared<Factory<Crashes>>("crashes"));
  registry.add(std::make_shared<Factory<Blocks>>("blocks"));
  registry.add(std::make_shared<Factory<Declines>>("declines"));
  registry.add(std::make_shared<Factory<CannotConnect>>("cannot_connect"));
  registry.add(std::make_shared<Factory<Sound, crash_when_asked>>("crashes_when_asked"));
  registry.add(std::make_shared<Factory<Sound, refuse_rudely>>("rude"));
}

}  // namespace
}  // namespace tensorway::test

const tensorway::Plugin* tensorway_plugin() {
  static const tensorway::Plugin plugin{.add_to = tensorway::test::add_backends};
  return &plugin;
}
