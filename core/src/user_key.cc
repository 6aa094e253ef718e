#include "tensorway/detail/user_key.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <optional>

#include "tensorway/backend/process.h"
#include "tensorway/error.h"

namespace tensorway::detail {
namespace {

constexpr std::size_t kKeyDigits = 64;
constexpr mode_t kOthersAccess = S_IRWXG | S_IRWXO;

[[noreturn]] void refuse_key(const std::filesystem::path& file, std::string_view cause,
                             std::string_view remedy) {
  throw InvalidArgument(fmt::format("cannot use the key file \"{}\": {}; {}, or set TENSORWAY_SECRET",
                                    file.string(), cause, remedy));
}

bool belongs_to_user(const std::filesystem::path& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 && status.st_uid == geteuid();
}

std::filesystem::path home_directory() {
  if (const char* home = std::getenv("HOME"); home != nullptr && *home == '/') return home;
  std::array<char, 16384> strings{};
  passwd entry{};
  passwd* found = nullptr;
  getpwuid_r(geteuid(), &entry, strings.data(), strings.size(), &found);
  return found != nullptr ? found->pw_dir : "";
}

/// Gives nothing if there is no such file.
std::optional<std::string> read_key(const std::filesystem::path& file, int flags) {
  // O_NONBLOCK, since opening a named pipe would wait for a writer.
  const Fd fd = Fd::open([&] { return ::open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | flags); });
  const int problem = errno;
  struct stat status {};
  if ((fd ? fstat(fd.get(), &status) : lstat(file.c_str(), &status)) != 0) return std::nullopt;
  if (status.st_uid != geteuid()) {
    refuse_key(file, fmt::format("it belongs to user {}, and this is user {}", status.st_uid, geteuid()),
               "have it deleted");
  }
  if (!S_ISREG(status.st_mode)) refuse_key(file, "it is not a regular file", "delete it");
  // Another process has made it between `open` and `lstat`.
  if (!fd && problem == ENOENT) return read_key(file, flags);
  if (!fd) refuse_key(file, describe_errno(problem), "let this process read it");
  if ((status.st_mode & kOthersAccess) != 0) {
    refuse_key(file, fmt::format("its mode is {:04o}, which lets others use it", status.st_mode & 07777U),
               "delete it to get a new key, run chmod 600 on it");
  }

  std::string text(2 * kKeyDigits, '\0');
  const ssize_t size = ::read(fd.get(), text.data(), text.size());
  if (size < 0) refuse_key(file, describe_errno(errno), "let this process read it");
  text.resize(size);
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  if (text.size() != kKeyDigits || text.find_first_not_of("0123456789abcdefABCDEF") != std::string::npos)
    refuse_key(file, "it does not hold 64 hexadecimal digits", "delete it to get a new key");
  return text;
}

/// Returns why the folder cannot hold a key, or nothing. The file appears whole, and of several processes
/// only the first makes it: `link` ensures both, on NFS too.
std::optional<std::string> make_key(const std::filesystem::path& file) {
  const std::string draft = fmt::format("{}.{}", file.string(), random_hex());
  const Fd fd = Fd::open(
      [&] { return ::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR); });
  if (!fd) return describe_errno(errno);

  const std::string text = random_hex() + random_hex() + '\n';
  std::optional<std::string> failure;
  struct stat status {};
  if (fstat(fd.get(), &status) != 0 || status.st_uid != geteuid() || (status.st_mode & kOthersAccess) != 0) {
    failure = "its file system does not keep a file private";
  } else if (::write(fd.get(), text.data(), text.size()) != std::ssize(text) || fsync(fd.get()) != 0 ||
             (link(draft.c_str(), file.c_str()) != 0 && errno != EEXIST)) {
    failure = describe_errno(errno);
  }
  unlink(draft.c_str());
  return failure;
}

}  // namespace

UserKey load_user_key(const std::vector<std::filesystem::path>& shared_folders) {
  std::vector<std::pair<std::filesystem::path, int>> places;
  const std::filesystem::path home = home_directory();
  const std::filesystem::path at_home = home / ".tensorway_key";
  // Under sudo HOME may be another user's, whom a key of root's would lock out.
  if (home.is_absolute() && (belongs_to_user(home) || belongs_to_user(at_home)))
    places.emplace_back(at_home, 0);
  for (const std::filesystem::path& folder : shared_folders)
    places.emplace_back(folder / fmt::format("tensorway_key_{}", geteuid()), O_NOFOLLOW);

  std::vector<std::string> problems;
  for (const auto& [file, flags] : places) {
    if (std::optional<std::string> text = read_key(file, flags)) return {file, std::move(*text)};
    const std::optional<std::string> failure = make_key(file);
    // Read again even after a failure, since another process may have succeeded.
    if (std::optional<std::string> text = read_key(file, flags)) return {file, std::move(*text)};
    if (!failure) refuse_key(file, "it has vanished", "try again");
    problems.push_back(fmt::format("\"{}\": {}", file.string(), *failure));
  }
  throw InvalidArgument(
      fmt::format("cannot make a key file ({}); give this user a home directory that it can write, or set "
                  "TENSORWAY_SECRET",
                  fmt::join(problems, "; ")));
}

}  // namespace tensorway::detail
