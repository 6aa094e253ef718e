#include <gmock/gmock.h>

#include <algorithm>
#include <csignal>
#include <functional>
#include <nlohmann/json.hpp>
#include <sstream>

#include "config/sources.h"
#include "tensorway/detail/user_key.h"
#include "tensorway/tensorway.h"
#include "tools/process.h"

namespace tensorway::testing {
namespace {

using nlohmann::json;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::Not;

using UsageTest = ConfigSources;
using DoctorTest = ConfigSources;
using BenchTest = ConfigSources;

void expect_failure(const Outcome& outcome, int status, const ::testing::Matcher<std::string>& error) {
  EXPECT_EQ(outcome.status, status) << outcome.err;
  EXPECT_THAT(outcome.err, error);
  EXPECT_EQ(outcome.out, "");
}

std::string output_of(const std::vector<std::string>& arguments) {
  const Outcome outcome = run(arguments);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return outcome.out;
}

std::string url_of(Command& listener) {
  const std::string line = listener.err_line();
  return line.substr(line.find("tcp://"));
}

/// A benchmark with its own peer that has begun to measure, and has far to go.
class LongBench : public Command {
 public:
  LongBench() : Command({"bench", "--sizes", "8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8,8"}) {
    EXPECT_THAT(out_line(), HasSubstr("peer: "));
  }
};

/// Runs a benchmark against an echo that passes each buffer through `damage` before it sends it back.
Outcome bench_against(const std::function<void(std::span<std::byte>)>& damage) {
  Context context(builtin_registry());
  Listener listener = context.listen();
  Command command({"bench", "--connect", listener.url(), "--sizes", "4KiB", "--json"});
  Pipe pipe = listener.accept().get();
  for (auto next = pipe.next(); !next.failure(); next = pipe.next()) {
    const Buffer buffer = context.allocate(4096);
    pipe.receive(std::move(next.get()), {&buffer, 1}).result.get();
    damage(buffer.bytes());
    pipe.send({}, {&buffer, 1});
  }
  return command.finish();
}

TEST_F(UsageTest, HelpAndVersionSucceed) {
  EXPECT_THAT(output_of({"--help"}), AllOf(HasSubstr("doctor"), HasSubstr("bench")));
  EXPECT_THAT(output_of({"--version"}), ContainsRegex("^tensorway [0-9]+\\.[0-9]+"));
}

TEST_F(UsageTest, MistakesAreNamed) {
  expect_failure(run({}), 2, HasSubstr("doctor"));
  expect_failure(run({"docter"}), 2, HasSubstr("docter"));
  expect_failure(run({"doctor", "--jsno"}), 2, HasSubstr("--jsno"));
  expect_failure(run({"doctor", "--config", ""}), 2, HasSubstr("is empty"));
  expect_failure(run({"doctor", "bench"}), 2, HasSubstr("bench"));
  expect_failure(run({"bench", "--channel", ""}), 2, HasSubstr("--channel"));
  expect_failure(run({"bench", "--listen", "tcp://127.0.0.1:0", "--connect", "x"}), 2, HasSubstr("excludes"));
  for (const char* sizes : {"", ",", "big", "8,-1", "1.5", "4XB", "99999EiB"}) {
    SCOPED_TRACE(sizes);
    expect_failure(run({"bench", "--sizes", sizes}), 2, HasSubstr("--sizes"));
  }
}

TEST_F(DoctorTest, JsonHoldsTheSettingsInForceAndEveryBackend) {
  set_variable("TENSORWAY_CHANNELS", "basic");
  const std::string out = output_of({"doctor", "--json", "--config",
                                     write("transports = ['tcp']\nchannels = ['shm']\nsecret = 'hunter2'")});
  EXPECT_THAT(out, Not(HasSubstr("hunter2")));
  const json report = json::parse(out);
  EXPECT_EQ(report.at("key_file"), "");
  EXPECT_EQ(report.at("settings").at("transports"), json::array({"tcp"}));
  EXPECT_EQ(report.at("settings").at("channels"), json::array({"basic"}));
  std::vector<std::string> backends;
  for (const json& backend : report.at("backends")) {
    backends.push_back(backend.at("kind").get<std::string>() + ' ' + backend.at("name").get<std::string>());
    const bool has_reason = !backend.at("reason").get<std::string>().empty();
    EXPECT_TRUE(backend.at("usable").get<bool>() || has_reason) << backend;
  }
  EXPECT_THAT(backends, IsSupersetOf({"transport tcp", "transport shm", "channel basic", "channel shm",
                                      "channel cma", "channel local", "channel ucx", "channel cuda_ipc",
                                      "channel cuda_staged", "channel nccl"}));
}

TEST_F(DoctorTest, SaysWhereTheKeyIsWithoutShowingIt) {
  const detail::UserKey key = detail::load_user_key();
  const std::string out = output_of({"doctor", "--json"});
  EXPECT_EQ(json::parse(out).at("key_file"), key.file.string());
  EXPECT_THAT(out, Not(HasSubstr(key.text)));
  EXPECT_THAT(output_of({"doctor"}), AllOf(HasSubstr(key.file.string()), Not(HasSubstr(key.text))));
}

TEST_F(DoctorTest, SaysWhetherTrafficIsEncrypted) {
  EXPECT_EQ(json::parse(output_of({"doctor", "--json"})).at("encrypted"), true);
  EXPECT_THAT(output_of({"doctor"}), AllOf(HasSubstr("is encrypted by TLS"), Not(HasSubstr("NOT")),
                                           ContainsRegex("transport +tls +#2 +yes")));
  set_variable("TENSORWAY_TRANSPORTS", "shm,tcp");
  set_variable("TENSORWAY_CHANNELS", "ucx,basic");
  EXPECT_EQ(json::parse(output_of({"doctor", "--json"})).at("encrypted"), false);
  EXPECT_THAT(output_of({"doctor"}),
              AllOf(HasSubstr("URLs is NOT encrypted"), HasSubstr("ucx is NOT encrypted")));
}

TEST_F(DoctorTest, TablesShowTheOrderOfPreference) {
  set_variable("TENSORWAY_CONFIG", write("channels = ['shm', 'basic']"));
  EXPECT_THAT(output_of({"doctor"}),
              AllOf(ContainsRegex("spin_us +1000\n"), ContainsRegex("channel +basic +#2 +yes"),
                    ContainsRegex("channel +cma +no ")));
}

TEST_F(DoctorTest, EveryBackendsRowFitsTheColumns) {
  const std::string out = output_of({"doctor"});
  std::istringstream rows(out.substr(out.find("\nkind ") + 1));
  std::string heading;
  std::getline(rows, heading);
  std::size_t count = 0;
  for (std::string row; std::getline(rows, row); ++count)
    EXPECT_THAT(row.substr(heading.find("usable") - 1), ContainsRegex("^ (yes|no +[^ ])")) << row;
  EXPECT_EQ(count, builtin_registry().diagnose(Config::defaults()).size());
}

TEST_F(DoctorTest, BadConfigurationFails) {
  expect_failure(run({"doctor", "--json", "--config", file_}), 1, HasSubstr(file_));
  expect_failure(run({"doctor", "--config", write("channels = ['pigeon']")}), 1,
                 AllOf(HasSubstr("pigeon"), HasSubstr("basic")));
}

TEST_F(DoctorTest, SaysWhyTheGpuBackendsAreUnusable) {
  set_variable("CUDA_VISIBLE_DEVICES", "");
  int count = 0;
  const json report = json::parse(output_of({"doctor", "--json"}));
  for (const json& backend : report.at("backends")) {
    const std::string name = backend.at("name");
    if (!name.starts_with("cuda") && name != "nccl") continue;
    ++count;
    EXPECT_FALSE(backend.at("usable")) << name;
    EXPECT_THAT(backend.at("reason").get<std::string>(), ContainsRegex("libcuda|cuInit|CUDA")) << name;
  }
  EXPECT_EQ(count, 3);
}

TEST_F(BenchTest, NamesWhatIsWrongWithADevice) {
  set_variable("CUDA_VISIBLE_DEVICES", "");
  expect_failure(run({"bench", "--device", "cuda:x"}), 1, HasSubstr("cuda:x"));
  expect_failure(run({"bench", "--device", "cuda", "--channel", "shm"}), 1, HasSubstr("does not carry"));
  expect_failure(run({"bench", "--device", "cuda", "--json"}), 1, ContainsRegex("libcuda|cuInit|CUDA"));
}

#ifdef STANDIN_DIR
TEST_F(BenchTest, EchoesDeviceMemoryBesidePlainCopies) {
  set_variable("LD_LIBRARY_PATH", STANDIN_DIR);
  EXPECT_THAT(output_of({"bench", "--device", "cuda", "--sizes", "4KiB"}),
              ContainsRegex("4 KiB .* cuda_ipc\n"));
  const json rows = json::parse(output_of(
      {"bench", "--device", "cuda:1,cpu", "--channel", "cuda_staged", "--sizes", "1MiB", "--json"}));
  for (const char* rate : {"gb_per_s", "copy_gb_per_s", "pinned_gb_per_s"})
    EXPECT_GT(rows.at(0).at(rate), 0) << rate;
}
#endif

TEST_F(BenchTest, JsonHasOneRowPerSize) {
  const json rows = json::parse(output_of({"bench", "--sizes", "0,3, 1mib", "--json"}));
  std::vector<double> sizes;
  for (const json& row : rows) {
    sizes.push_back(row.at("bytes"));
    const double rtt_us = row.at("rtt_us");
    EXPECT_EQ(row.size(), 4U);
    EXPECT_GT(rtt_us, 0);
    EXPECT_GE(row.at("rtt_p99_us").get<double>(), rtt_us);
    EXPECT_NEAR(row.at("gb_per_s").get<double>(), 2 * sizes.back() / (rtt_us * 1e-6) / 1e9, 1e-6);
  }
  EXPECT_THAT(sizes, ::testing::ElementsAre(0, 3, 1 << 20));
}

TEST_F(BenchTest, TableShowsTheRouteThatWasAskedFor) {
  set_variable("TENSORWAY_CHANNELS", "cma");
  EXPECT_THAT(output_of({"bench", "--transport", "tcp", "--channel", "basic", "--sizes", "8,1MiB"}),
              AllOf(HasSubstr("transport: tcp\n"), ContainsRegex(" 8 B [0-9. ]+ inline\n"),
                    ContainsRegex(" 1 MiB [0-9. ]+ basic\n")));
  EXPECT_THAT(output_of({"bench", "--transport", "shm", "--channel", "shm", "--sizes", "1MiB"}),
              AllOf(HasSubstr("transport: shm\n"), ContainsRegex(" 1 MiB [0-9. ]+ shm\n")));
}

TEST_F(BenchTest, UnusableChannelIsAnErrorEvenForInlineSizes) {
  expect_failure(run({"bench", "--channel", "local", "--sizes", "8"}), 1, HasSubstr("--channel local"));
}

TEST_F(BenchTest, RefusesWhatItCannotMeasure) {
  expect_failure(run({"bench", "--channel", "pigeon"}), 1, AllOf(HasSubstr("pigeon"), HasSubstr("basic")));
  expect_failure(run({"bench", "--transport", "pigeon"}), 1, AllOf(HasSubstr("pigeon"), HasSubstr("tcp")));
  expect_failure(run({"bench", "--channel", "local,basic"}), 1, HasSubstr("is a list"));
  expect_failure(run({"bench", "--sizes", "8,1PiB"}), 1, HasSubstr("memory"));
  expect_failure(run({"bench", "--sizes", "99999999999999999999999"}), 1, HasSubstr("memory"));
  expect_failure(run({"bench", "--connect", "no url"}), 1, HasSubstr("no url"));
}

TEST_F(BenchTest, ListenerServesOneClientThatKnowsTheSecret) {
  set_variable("TENSORWAY_SECRET", "right");
  Command listener({"bench", "--listen", "tcp://127.0.0.1:0"});
  const std::vector<std::string> client{"bench", "--connect", url_of(listener), "--sizes", "200kB", "--json"};
  set_variable("TENSORWAY_SECRET", "wrong");
  expect_failure(run(client), 1, HasSubstr("secret"));
  set_variable("TENSORWAY_SECRET", "right");
  EXPECT_EQ(json::parse(output_of(client)).at(0).at("bytes"), 200'000);
  const Outcome served = listener.finish();
  EXPECT_EQ(served.status, 0) << served.err;
}

TEST_F(BenchTest, ListenerTellsAStrangeClientWhyItStops) {
  Command listener({"bench", "--listen", "tcp://127.0.0.1:0"});
  Context context(builtin_registry());
  Pipe pipe = context.connect(url_of(listener));
  pipe.send({});
  const Descriptor answer = pipe.next().get();
  const std::string text(reinterpret_cast<const char*>(answer.metadata().data()), answer.metadata().size());
  EXPECT_THAT(text, HasSubstr("bench --connect"));
  expect_failure(listener.finish(), 1, HasSubstr(text));
}

TEST_F(BenchTest, NoticesADamagedEcho) {
  EXPECT_EQ(bench_against([](std::span<std::byte>) {}).status, 0);
  expect_failure(bench_against([](std::span<std::byte> bytes) { bytes[2000] ^= std::byte{1}; }), 1,
                 HasSubstr("at byte 2000"));
}

TEST_F(BenchTest, NoticesAStaleEcho) {
  std::vector<std::byte> first;
  const auto repeat_first = [&first](std::span<std::byte> bytes) {
    if (first.empty()) first.assign(bytes.begin(), bytes.end());
    std::ranges::copy(first, bytes.begin());
  };
  expect_failure(bench_against(repeat_first), 1, HasSubstr("differs"));
}

TEST_F(BenchTest, OwnPeerDiesWithTheCommandEvenWhenFrozen) {
  LongBench bench;
  kill(bench.child(), SIGSTOP);
  kill(bench.pid(), SIGKILL);
  EXPECT_EQ(bench.finish().status, 128 + SIGKILL);
}

TEST_F(BenchTest, DeadPeerIsAnError) {
  LongBench bench;
  kill(bench.child(), SIGKILL);
  const Outcome outcome = bench.finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("127.0.0.1"));
}

TEST_F(BenchTest, FrozenPeerIsAnError) {
  set_variable("TENSORWAY_CONNECT_TIMEOUT_S", "3");
  LongBench bench;
  kill(bench.child(), SIGSTOP);
  const Outcome outcome = bench.finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("has not answered for 3.0 s"));
}

}  // namespace
}  // namespace tensorway::testing
