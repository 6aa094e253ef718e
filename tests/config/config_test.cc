#include <gmock/gmock.h>

#include <functional>
#include <map>
#include <nlohmann/json.hpp>

#include "config/sources.h"
#include "tensorway/tensorway.h"

namespace tensorway::testing {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

using ConfigTest = ConfigSources;

constexpr std::string_view kEveryKey = R"(
transports = ["tcp"]
channels = ["shm", "basic"]
plugins = ["/opt/vendor/fabric.so"]
host_id = "rack 7"
interface = "lo"
secret = "hunter2"
tls_certificate = "worker.pem"
tls_key = "worker.key"
tls_ca = "ca.pem"
log = "debug"
spin_us = 7
connect_timeout_s = 1.5
peer_timeout_s = 2.5
max_frame_bytes = "1MiB"
max_buffers = 100
max_nesting = 5
receive_window = "2MiB"
max_queued_messages = 1_000
max_queued_bytes = 4096
buffer_cache = 0
copy_threads = 3
stripes = 4
io_threads = 2
cma_allow_ptrace = true
cuda_ipc_outbox = "16MiB"
metrics = false
)";

std::string error_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return "no error";
}

std::string load_error() {
  return error_of([] { Config::load().validate(builtin_registry()); });
}

std::string load_error(const std::string& file) {
  return error_of([&] { Config::load(file).validate(builtin_registry()); });
}

json values(const Config& config) { return json::parse(config.to_json()); }

std::string variable_of(std::string key) {
  for (char& c : key) c = static_cast<char>(std::toupper(c));
  return "TENSORWAY_" + key;
}

std::string as_text(const json& value) {
  if (!value.is_array()) return value.is_string() ? value.get<std::string>() : value.dump();
  std::string text;
  for (const json& item : value) text += (text.empty() ? "" : ",") + item.get<std::string>();
  return text;
}

TEST_F(ConfigTest, WithoutSourcesLoadsValidDefaults) {
  EXPECT_EQ(Config::load().to_json(), Config::defaults().to_json());
  EXPECT_EQ(load_error(), "no error");
}

TEST_F(ConfigTest, FileSetsEveryField) {
  const Config config = Config::load(write(kEveryKey));
  EXPECT_THAT(config.transports, ElementsAre("tcp"));
  EXPECT_THAT(config.channels, ElementsAre("shm", "basic"));
  EXPECT_EQ(config.interface, "lo");
  EXPECT_EQ(config.secret, "hunter2");
  EXPECT_EQ(config.log, LogLevel::kDebug);
  EXPECT_EQ(config.spin, 7us);
  EXPECT_EQ(config.connect_timeout, 1500ms);
  EXPECT_EQ(config.receive_window, 2U << 20);
  EXPECT_EQ(config.max_queued_messages, 1000U);
  EXPECT_EQ(config.max_queued_bytes, 4096U);
  EXPECT_EQ(config.buffer_cache, 0U);
  EXPECT_EQ(config.copy_threads, 3U);
  EXPECT_TRUE(config.cma_allow_ptrace);
  EXPECT_EQ(config.cuda_ipc_outbox, 16U << 20);
}

TEST_F(ConfigTest, EveryKeyHasAVariableAndCanBeSet) {
  const json wanted = values(Config::load(write(kEveryKey)));
  Config assigned = Config::defaults();
  for (const auto& item : wanted.items()) {
    EXPECT_NE(item.value(), values(Config::defaults())[item.key()]) << item.key() << " is not in kEveryKey";
    set_variable(variable_of(item.key()), as_text(item.value()));
    assigned.set(item.key(), as_text(item.value()));
  }
  EXPECT_EQ(values(Config::load()), wanted);
  EXPECT_EQ(values(assigned), wanted);
}

TEST_F(ConfigTest, CodeWinsOverEnvironmentAndThatOverTheFile) {
  set_variable("TENSORWAY_CONFIG", write("spin_us = 1\ncopy_threads = 1\nbuffer_cache = 1"));
  set_variable("TENSORWAY_COPY_THREADS", "5");
  set_variable("TENSORWAY_BUFFER_CACHE", "5");
  Config config = Config::load();
  config.set("buffer_cache", "9");
  EXPECT_EQ(config.spin, 1us);
  EXPECT_EQ(config.copy_threads, 5U);
  EXPECT_EQ(config.buffer_cache, 9U);
  EXPECT_EQ(Config::defaults().copy_threads, 2U);
}

TEST_F(ConfigTest, AKeyOfAnEarlierReleaseIsIgnored) {
  set_variable("TENSORWAY_CUDA_IPC_CLOSE_IDLE", "false");
  Config config = Config::load(write("cuda_ipc_close_idle = false"));
  config.set("cuda_ipc_close_idle", "true");
  EXPECT_EQ(config.to_json(), Config::defaults().to_json());
}

TEST_F(ConfigTest, GivenFileReplacesTheVariable) {
  set_variable("TENSORWAY_CONFIG", "/no/such/file");
  EXPECT_EQ(Config::load(write("spin_us = 1")).spin, 1us);
}

TEST_F(ConfigTest, EmptyVariableCountsAsUnset) {
  for (const char* name : {"TENSORWAY_CONFIG", "TENSORWAY_CHANNELS", "TENSORWAY_NONSENSE"})
    set_variable(name, "");
  set_variable("TENSORWAY_SPIN_US", " ");
  set_variable("TENSORWAY_SECRET", "");
  EXPECT_EQ(Config::load().to_json(), Config::defaults().to_json());
  EXPECT_EQ(Config::load(write("secret = 'kept'")).secret, "kept");
}

TEST_F(ConfigTest, ReadsAFileSavedOnWindows) {
  const Config config = Config::load(write("\xEF\xBB\xBFTransports = [' TCP ']\r\n\r\n\tLOG = 'Info'  \r\n"));
  EXPECT_THAT(config.transports, ElementsAre("tcp"));
  EXPECT_EQ(config.log, LogLevel::kInfo);
}

TEST_F(ConfigTest, AcceptsCommonSpellings) {
  struct Case {
    const char* key;
    const char* text;
    json value;
  };
  const std::vector<Case> cases{
      {"channels", " SHM , basic,\r", json::array({"shm", "basic"})},
      {"interface", " Lo\n", "Lo"},
      {"interface", "", ""},
      {"log", "WARN", "warning"},
      {"spin_us", "0", 0},
      {"spin_us", "1e6", 1'000'000},
      {"spin_us", "2.6", 3},
      {"connect_timeout_s", "0.001", 0.001},
      {"connect_timeout_s", " .29 ", 0.29},
      {"receive_window", "1.5 gib", 3U << 29},
      {"receive_window", "64MB", 64'000'000},
      {"receive_window", "12B", 12},
      {"buffer_cache", "18446744073709551615", SIZE_MAX},
      {"max_queued_bytes", "1GiB", Config::kMaxQueuedBytes},
      {"copy_threads", "64", 64},
      {"cma_allow_ptrace", "Yes", true},
      {"cma_allow_ptrace", "0", false},
  };
  for (const Case& given : cases) {
    Config config = Config::load(write(kEveryKey));
    config.set(given.key, given.text);
    EXPECT_EQ(values(config)[given.key], given.value) << given.key << " = " << given.text;
  }
}

TEST_F(ConfigTest, RefusedValueIsNamedAndChangesNothing) {
  const std::map<std::string, std::vector<std::string>> cases{
      {"log", {"loud", "3", ""}},
      {"spin_us", {"-1", "1000001", "5ms", "nan", "inf", "1e99999", "fast", "0x10", ""}},
      {"connect_timeout_s", {"0", "0.0001", "1,5", "1e10"}},
      {"receive_window", {"0", "-1MiB", "MiB", "64M", "1.5", "1 000", "nanGiB"}},
      {"buffer_cache", {"-1", "18446744073709551616", "99999999TiB"}},
      {"max_queued_messages", {"0", "1048577", "1KiB"}},
      {"max_queued_bytes", {"0", "1025MiB"}},
      {"copy_threads", {"0", "65", "2.5"}},
      {"stripes", {"-1", "65"}},
      {"io_threads", {"-1", "65"}},
      {"cma_allow_ptrace", {"2", "maybe"}},
  };
  for (const auto& entry : cases) {
    for (const std::string& text : entry.second) {
      Config config = Config::defaults();
      EXPECT_THAT(error_of([&] { config.set(entry.first, text); }),
                  AllOf(StartsWith(entry.first + " must be "), HasSubstr("not \"" + text + '"')));
      EXPECT_EQ(config.to_json(), Config::defaults().to_json());
    }
  }
}

// AddressSanitizer sees a read past the end.
TEST_F(ConfigTest, ANumberNeedsNoTerminator) {
  const std::vector<char> text{'1', '2'};
  Config config = Config::defaults();
  config.set("copy_threads", {text.data(), text.size()});
  EXPECT_EQ(config.copy_threads, 12U);
}

TEST_F(ConfigTest, BadFileEntryIsNamedWithItsLine) {
  const std::map<std::string, std::string> cases{
      {"chanels = ['shm']", R"(unknown key "chanels"; valid keys: transports, channels, plugins,)"},
      {"[tensorway]\nlog = 'info'", R"(unknown key "tensorway")"},
      {"transports = []", "transports must be a list of one or more names, best first, not empty"},
      {"channels = ['shm', 'SHM']", R"(channels lists "shm" twice)"},
      {"channels = ['shm', 3]", "not a list that holds a TOML integer"},
      {"interface = 0", "not a TOML integer"},
      {"spin_us = true", "not a TOML boolean"},
      {"spin_us = [1]", "not a TOML array"},
      {"spin_us = nan", "from 0 to 1000000"},
      {"copy_threads = 65", R"(a whole number from 1 to 64, not "65")"},
      {"log = info", "not valid TOML"},
  };
  for (const auto& entry : cases) {
    EXPECT_THAT(load_error(write("# first\n" + entry.first)),
                AllOf(StartsWith(file_ + ":2: "), HasSubstr(entry.second)));
  }
}

TEST_F(ConfigTest, KeyGivenTwiceIsRefused) {
  EXPECT_THAT(load_error(write("LOG = 'off'\nlog = 'info'")),
              HasSubstr("log is also set at " + file_ + ":1"));
  EXPECT_THAT(load_error(write("log = 'off'\nlog = 'info'")), StartsWith(file_ + ":2: "));
}

TEST_F(ConfigTest, BadVariableIsNamed) {
  set_variable("TENSORWAY_CHANNELS", ",");
  EXPECT_THAT(load_error(), StartsWith("TENSORWAY_CHANNELS: channels must be a list"));
  clear_variables();
  set_variable("TENSORWAY_CHANNEL", "shm");
  EXPECT_THAT(load_error(), AllOf(HasSubstr(R"(unknown environment variable "TENSORWAY_CHANNEL")"),
                                  HasSubstr("TENSORWAY_CONFIG, TENSORWAY_TRANSPORTS, TENSORWAY_CHANNELS")));
}

TEST_F(ConfigTest, UnknownBackendOrInterfaceIsNamedWithItsSourceAndTheValidOnes) {
  const std::map<std::string, std::string> valid{
      {"transports", "tcp"}, {"channels", "basic"}, {"interface", "lo"}};
  for (const auto& entry : valid) {
    clear_variables();
    const auto explains = AllOf(HasSubstr("pigeon"), HasSubstr(entry.second));
    EXPECT_THAT(load_error(write("\n" + entry.first + " = 'pigeon'")),
                AllOf(StartsWith(file_ + ":2: "), explains));
    set_variable(variable_of(entry.first), "pigeon");
    EXPECT_THAT(load_error(file_), AllOf(StartsWith(variable_of(entry.first) + ": "), explains));
  }
}

TEST_F(ConfigTest, SourceIsNotBlamedForWhatCodeAssigned) {
  set_variable("TENSORWAY_CHANNELS", "basic");
  Config config = Config::load();
  config.channels = {"pigeon"};
  EXPECT_THAT(error_of([&] { config.validate(builtin_registry()); }),
              AllOf(HasSubstr("pigeon"), Not(HasSubstr("TENSORWAY_CHANNELS:"))));
}

TEST_F(ConfigTest, ValidatesWhatCodeAssigned) {
  const std::map<std::string, std::function<void(Config&)>> cases{
      {"transports", [](Config& config) { config.transports.clear(); }},
      {"channels", [](Config& config) { config.channels.emplace_back("basic"); }},
      {"log", [](Config& config) { config.log = static_cast<LogLevel>(9); }},
      {"spin_us", [](Config& config) { config.spin = -1us; }},
      {"connect_timeout_s",
       [](Config& config) { config.connect_timeout = std::chrono::milliseconds::max(); }},
      {"receive_window", [](Config& config) { config.receive_window = 0; }},
      {"max_queued_messages",
       [](Config& config) { config.max_queued_messages = Config::kMaxQueuedMessages + 1; }},
      {"max_queued_bytes", [](Config& config) { config.max_queued_bytes = Config::kMaxQueuedBytes + 1; }},
      {"copy_threads", [](Config& config) { config.copy_threads = 0; }},
  };
  for (const auto& entry : cases) {
    Config config = Config::defaults();
    entry.second(config);
    EXPECT_THAT(error_of([&] { config.validate(builtin_registry()); }), StartsWith(entry.first));
  }
}

TEST_F(ConfigTest, UnreadableFileIsNamedWithTheCause) {
  EXPECT_THAT(load_error(file_), AllOf(HasSubstr(file_), HasSubstr("No such file")));
  EXPECT_THAT(load_error(::testing::TempDir()), HasSubstr("Is a directory"));
  set_variable("TENSORWAY_CONFIG", file_);
  EXPECT_THAT(load_error(), AllOf(StartsWith("TENSORWAY_CONFIG: "), HasSubstr(file_)));
  EXPECT_EQ(load_error(write(std::string(1 << 20, '\n'))), "no error");
  EXPECT_THAT(load_error(write(std::string((1 << 20) + 1, '\n'))), HasSubstr("larger than 1 MiB"));
  EXPECT_THAT(load_error(write(std::string_view("\xFF\xFEl\0o\0g\0", 8))), HasSubstr("UTF-8"));
}

TEST_F(ConfigTest, SecretIsKeptAsGivenAndNeverShown) {
  set_variable("TENSORWAY_SECRET", " Hunter2,9 ");
  EXPECT_EQ(Config::load().secret, " Hunter2,9 ");
  EXPECT_EQ(values(Config::load())["secret"], "(withheld)");
  EXPECT_EQ(values(Config::defaults())["secret"], "");
  for (const char* line :
       {"secret = 87654321", "secret = ['87654321']", "Secret = 876543218765432187654321", "secret 87654321",
        "secrte = '87654321'", "secret = [\n876543218765432187654321]"}) {
    EXPECT_THAT(load_error(write(line)), AllOf(StartsWith(file_), Not(HasSubstr("87654321")))) << line;
  }
  EXPECT_THAT(load_error(write("secret = 'x'\nlog = tru")), Not(HasSubstr("withheld")));
}

TEST_F(ConfigTest, UsersTextStaysText) {
  Config config = Config::defaults();
  config.interface = "a\"b\\\n\xFF{}";
  EXPECT_EQ(values(config)["interface"], "a\"b\\\n\uFFFD{}");
  EXPECT_THAT(error_of([&] { config.set("{}\x1b\n", "1"); }), HasSubstr(R"("{}\u001b\n")"));
}

TEST_F(ConfigTest, CodeOfTheManualReachesTheContext) {
  auto config = tensorway::Config::load();
  config.spin = std::chrono::microseconds(50);
  config.set("receive_window", "1GiB");
  const tensorway::Context context(tensorway::builtin_registry(), config);
  EXPECT_EQ(context.config().spin.count(), 50);
  EXPECT_EQ(context.config().receive_window, std::size_t{1} << 30);
}

TEST_F(ConfigTest, ManualListsEveryKeyWithItsVariableAndDefault) {
  std::vector<std::vector<std::string>> rows;
  std::ifstream manual(MANUAL);
  for (std::string line; std::getline(manual, line);) {
    if (!line.starts_with("| `")) continue;
    std::istringstream pieces(line);
    std::vector<std::string>& code = rows.emplace_back();
    for (std::string piece; std::getline(pieces, piece, '`') && std::getline(pieces, piece, '`');) {
      code.push_back(piece);
    }
  }
  ASSERT_EQ(rows.size(), values(Config::defaults()).size());
  std::string defaults;
  for (const auto& code : rows) {
    ASSERT_GE(code.size(), 3U);
    EXPECT_EQ(code[1], variable_of(code[0]));
    defaults += code[0] + " = " + code[2] + '\n';
  }
  EXPECT_EQ(Config::load(write(defaults)).to_json(), Config::defaults().to_json());
}

}  // namespace
}  // namespace tensorway::testing
