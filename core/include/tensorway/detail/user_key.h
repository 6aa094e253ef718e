#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tensorway::detail {

/// What stands in for the secret when none is configured.
struct UserKey {
  std::filesystem::path file;
  /// 64 hexadecimal digits.
  std::string text;
};

/// Reads this user's key, and makes it if there is none. It is in the home directory or, if that cannot hold
/// it, in the first of `shared_folders` that can. Those do not depend on `TMPDIR`, which may differ between
/// the processes of a job. Throws `InvalidArgument`.
UserKey load_user_key(const std::vector<std::filesystem::path>& shared_folders = {"/tmp", "/dev/shm"});

/// The value of `Config::status_secret`. It differs from the key, so that a worker of another job is refused.
inline std::string status_secret() { return "status " + load_user_key().text; }

}  // namespace tensorway::detail
