// The `plugins` key, and what a context makes of the files that it names.

#include <gmock/gmock.h>

#include "config/sources.h"
#include "tensorway/backend/plugin.h"
#include "tensorway/tensorway.h"

namespace tensorway::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

using PluginsTest = ConfigSources;

Config with_plugins(const std::vector<std::string>& files, const std::string& channel = "basic") {
  Config config = Config::defaults();
  config.plugins = files;
  config.channels = {channel};
  return config;
}

std::string refusal_of(const std::vector<std::string>& files) {
  try {
    const Context context(builtin_registry(), with_plugins(files));
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return "no error";
}

/// Two ends of a pipe, and one large message between them.
struct Crossing {
  explicit Crossing(const Config& config) : context(builtin_registry(), config) {
    std::ranges::fill(source.bytes(), std::byte{42});
    std::ranges::fill(target.bytes(), std::byte{0});
    sent = sender.send({}, {&source, 1}).result;
    received = receiver.receive(receiver.next().get(), {&target, 1}).result;
  }

  Context context;
  Listener listener = context.listen();
  Pipe sender = context.connect(listener.url());
  Pipe receiver = listener.accept().get();
  Buffer source = context.allocate(1 << 20);
  Buffer target = context.allocate(1 << 20);
  std::optional<Future<void>> sent;
  std::optional<Future<void>> received;
};

TEST_F(PluginsTest, ChannelThatTheVariablesSelectCarriesTheBytes) {
  set_variable("TENSORWAY_PLUGINS", TEST_PLUGINS "/chunked.so");
  set_variable("TENSORWAY_CHANNELS", "chunked,basic");
  const Crossing crossing(Config::load());
  crossing.sent->get();
  crossing.received->get();
  EXPECT_TRUE(std::ranges::equal(crossing.source.bytes(), crossing.target.bytes()));
  const ChannelUse use = crossing.sender.info().channels.at(0);
  EXPECT_EQ(use.name, "chunked");
  EXPECT_EQ(use.bytes_sent, 1U << 20);
}

TEST_F(PluginsTest, BackendsStayWithTheContextThatLoadedThem) {
  const Context loaded(builtin_registry(), with_plugins({TEST_PLUGINS "/chunked.so"}, "chunked"));
  EXPECT_THAT([] { const Context other(builtin_registry(), with_plugins({}, "chunked")); },
              ThrowsMessage<InvalidArgument>(HasSubstr("\"chunked\"")));
}

TEST_F(PluginsTest, SecondCompletionEndsThePipeAndNamesTheChannel) {
  Crossing crossing(with_plugins({TEST_PLUGINS "/faulty.so"}, "completes_twice"));
  EXPECT_THAT([&] { crossing.sender.next().get(); },
              ThrowsMessage<PeerLost>(HasSubstr("completes_twice completed a transfer twice")));
}

TEST_F(PluginsTest, AnotherVersionIsRefusedByName) {
  EXPECT_THAT(refusal_of({TEST_PLUGINS "/future.so"}),
              AllOf(HasSubstr(TEST_PLUGINS "/future.so"), HasSubstr(std::to_string(kPluginVersion + 1))));
}

TEST_F(PluginsTest, FileThatIsNoPluginIsNamedWithTheCause) {
  EXPECT_THAT(refusal_of({"/no/such.so"}), HasSubstr("cannot load /no/such.so: No such file"));
  EXPECT_THAT(refusal_of({TEST_PLUGINS}), HasSubstr("it is not a file"));
  EXPECT_THAT(refusal_of({write("text")}), HasSubstr("cannot load " + file_));
  EXPECT_THAT(refusal_of({NO_PLUGIN}), HasSubstr(NO_PLUGIN " is no plugin"));
}

TEST_F(PluginsTest, NameThatIsTakenIsBlamedOnThePlugin) {
  EXPECT_THAT(refusal_of({TEST_PLUGINS "/chunked.so", TEST_PLUGINS "/./chunked.so"}),
              AllOf(HasSubstr("/./chunked.so"), HasSubstr("\"chunked\" is already registered")));
}

TEST_F(PluginsTest, RefusalPointsToTheSetting) {
  const Config config = Config::load(write("\nplugins = ['/no/such.so']"));
  EXPECT_THAT([&] { config.validate(builtin_registry()); },
              ThrowsMessage<InvalidArgument>(HasSubstr(file_ + ":2: cannot load /no/such.so")));
}

TEST_F(PluginsTest, PathsKeepTheirSpellingAndStartWhereTheyAreGiven) {
  const std::filesystem::path folder = std::filesystem::path(file_).parent_path();
  EXPECT_THAT(Config::load(write(R"(plugins = ['A b.so', '/x,y\z.so'])")).plugins,
              ElementsAre((folder / "A b.so").string(), R"(/x,y\z.so)"));
  set_variable("TENSORWAY_PLUGINS", R"(A.so, /x\,y.so)");
  EXPECT_THAT(Config::load().plugins,
              ElementsAre((std::filesystem::current_path() / "A.so").string(), "/x,y.so"));
  EXPECT_THAT([] { Config::defaults().set("plugins", "/a.so,/a.so"); },
              ThrowsMessage<InvalidArgument>(HasSubstr("twice")));
}

}  // namespace
}  // namespace tensorway::testing
