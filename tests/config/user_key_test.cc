#include "tensorway/detail/user_key.h"

#include <gmock/gmock.h>
#include <sys/stat.h>

#include <future>
#include <latch>
#include <set>

#include "config/sources.h"
#include "tensorway/tensorway.h"

namespace tensorway::testing {
namespace {

namespace fs = std::filesystem;

constexpr uid_t kOtherUser = 54321;

/// Gives a test an empty home, and two folders in place of /tmp and /dev/shm.
class UserKeyTest : public ConfigSources {
 protected:
  UserKeyTest() {
    for (const fs::path& folder : {home_, shared_, spare_}) fs::create_directories(folder);
    set_variable("HOME", home_);
  }

  ~UserKeyTest() override {
    set_variable("HOME", real_home_);
    fs::remove_all(root_);
  }

  [[nodiscard]] detail::UserKey load() const { return detail::load_user_key({shared_, spare_}); }

  void expect_refusal(const std::string& cause) const {
    using ::testing::HasSubstr;
    EXPECT_THAT([&] { (void)load(); },
                ::testing::ThrowsMessage<InvalidArgument>(
                    ::testing::AllOf(HasSubstr(root_), HasSubstr(cause), HasSubstr("TENSORWAY_SECRET"))));
  }

  const std::string real_home_ = std::getenv("HOME") != nullptr ? std::getenv("HOME") : "";
  const fs::path root_ = ::testing::TempDir() + "tensorway keys " + std::to_string(getpid());
  const fs::path home_ = root_ / "home";
  const fs::path shared_ = root_ / "shared";
  const fs::path spare_ = root_ / "spare";
};

TEST_F(UserKeyTest, AllWhoRaceForItGetTheSamePrivateFile) {
  constexpr int kRacers = 16;
  std::latch start(kRacers);
  std::vector<std::future<std::string>> racers(kRacers);
  for (auto& racer : racers) {
    racer = std::async(std::launch::async, [&] {
      start.arrive_and_wait();
      return load().text;
    });
  }
  std::set<std::string> texts;
  for (auto& racer : racers) texts.insert(racer.get());
  const detail::UserKey key = load();
  EXPECT_EQ(texts, std::set{key.text});
  EXPECT_EQ(std::vector<fs::path>(fs::directory_iterator(home_), {}), std::vector{key.file});
  EXPECT_EQ(fs::status(key.file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  fs::remove(key.file);
  EXPECT_NE(load().text, key.text);
}

TEST_F(UserKeyTest, MayEndInAnyLineBreak) {
  const detail::UserKey key = load();
  for (const char* end : {"", "\n", "\r\n", "\n\n"}) {
    std::ofstream(key.file) << key.text << end;
    EXPECT_EQ(load().text, key.text);
  }
}

TEST_F(UserKeyTest, WrongModeContentsOrKindIsNamed) {
  const detail::UserKey key = load();
  chmod(key.file.c_str(), 0640);
  expect_refusal("mode is 0640");
  chmod(key.file.c_str(), 0600);
  for (const std::string& text : {std::string(), key.text.substr(1), key.text + "0", std::string(64, 'x')}) {
    std::ofstream(key.file) << text;
    expect_refusal("64 hexadecimal digits");
  }
  fs::remove(key.file);
  mkfifo(key.file.c_str(), 0600);
  expect_refusal("not a regular file");
}

TEST_F(UserKeyTest, WithoutAWritableHomeItIsInTheFirstSharedFolderThatWorks) {
  // Not even root can write the last.
  for (const fs::path& home : {root_ / "missing", fs::path("/proc/self")}) {
    set_variable("HOME", home);
    EXPECT_EQ(load().file.parent_path(), shared_);
    EXPECT_EQ(load().text, load().text);
  }
  fs::remove_all(shared_);
  EXPECT_EQ(load().file.parent_path(), spare_);
  fs::remove_all(spare_);
  expect_refusal("cannot make a key file");
}

TEST_F(UserKeyTest, ALinkInASharedFolderIsRefused) {
  const fs::path target = load().file;
  set_variable("HOME", root_ / "missing");
  const fs::path file = load().file;
  fs::remove(file);
  fs::create_symlink(target, file);
  expect_refusal("not a regular file");
}

TEST_F(UserKeyTest, AnotherUsersHomeIsLeftAloneAndTheirFileIsRefused) {
  if (chown(home_.c_str(), kOtherUser, kOtherUser) != 0) GTEST_SKIP() << "only root can give a file away";
  const fs::path file = load().file;
  EXPECT_TRUE(fs::is_empty(home_));
  ASSERT_EQ(chown(file.c_str(), kOtherUser, kOtherUser), 0);
  expect_refusal("belongs to user 54321");
}

TEST_F(UserKeyTest, AContextUsesItUnlessASecretIsConfigured) {
  set_variable("TENSORWAY_SECRET", "ours");
  EXPECT_EQ(Context(builtin_registry()).config().secret, "ours");
  EXPECT_TRUE(fs::is_empty(home_));
  clear_variables();
  EXPECT_EQ(Context(builtin_registry()).config().secret, load().text);
}

}  // namespace
}  // namespace tensorway::testing
