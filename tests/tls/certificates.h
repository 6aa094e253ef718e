#pragma once

#include <openssl/x509.h>

#include <filesystem>
#include <memory>

#include "conformance/backends.h"

namespace tensorway::test {

/// In days from now.
struct Validity {
  int from = -1;
  int until = 1;
};

/// A certificate authority whose files lie in a temporary folder for as long as it lives.
class Authority {
 public:
  /// The paths of PEM files.
  struct Identity {
    std::string certificate;
    std::string key;
  };

  explicit Authority(Validity validity = {});
  Authority(const Authority&) = delete;
  Authority& operator=(const Authority&) = delete;
  ~Authority();

  [[nodiscard]] std::string file() const { return folder_ / "ca.pem"; }
  Identity issue(Validity validity = {}, const std::string& passphrase = {});
  /// Those of an end on another host that has a new certificate, trusts this authority and speaks only tls.
  /// `more` wins.
  Settings settings(const Settings& more = {});

 private:
  std::filesystem::path folder_;
  std::shared_ptr<EVP_PKEY> key_;
  std::shared_ptr<X509> certificate_;
  int issued_ = 0;
};

}  // namespace tensorway::test
