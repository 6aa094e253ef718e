#include "tls/certificates.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <cstdlib>

namespace tensorway::test {
namespace {

void must(bool succeeded) {
  if (!succeeded) throw std::runtime_error("cannot make a certificate");
}

std::shared_ptr<EVP_PKEY> make_key() { return {EVP_EC_gen("P-256"), EVP_PKEY_free}; }

std::shared_ptr<BIO> create_file(const std::string& path) {
  return {BIO_new_file(path.c_str(), "w"), BIO_free};
}

/// Without an `issuer`, that of an authority.
std::shared_ptr<X509> certify(const std::string& path, EVP_PKEY* key, Validity validity, X509* issuer,
                              EVP_PKEY* issuers_key) {
  std::shared_ptr<X509> owner(X509_new(), X509_free);
  X509* made = owner.get();
  const std::string name = path.substr(path.size() - std::min<std::size_t>(path.size(), ub_common_name));
  must(X509_set_version(made, X509_VERSION_3) == 1 && X509_set_pubkey(made, key) == 1 &&
       X509_time_adj_ex(X509_getm_notBefore(made), validity.from, 0, nullptr) != nullptr &&
       X509_time_adj_ex(X509_getm_notAfter(made), validity.until, 0, nullptr) != nullptr &&
       X509_NAME_add_entry_by_txt(X509_get_subject_name(made), "CN", MBSTRING_ASC,
                                  reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0) == 1 &&
       X509_set_issuer_name(made, X509_get_subject_name(issuer != nullptr ? issuer : made)) == 1);
  const std::shared_ptr<X509_EXTENSION> role(X509V3_EXT_conf_nid(nullptr, nullptr, NID_basic_constraints,
                                                                 issuer != nullptr ? "CA:FALSE" : "CA:TRUE"),
                                             X509_EXTENSION_free);
  must(X509_add_ext(made, role.get(), -1) == 1 && X509_sign(made, issuers_key, EVP_sha256()) > 0 &&
       PEM_write_bio_X509(create_file(path).get(), made) == 1);
  return owner;
}

}  // namespace

Authority::Authority(Validity validity) : key_(make_key()) {
  std::string folder = std::filesystem::temp_directory_path() / "tensorway-tls-XXXXXX";
  must(mkdtemp(folder.data()) != nullptr);
  folder_ = folder;
  certificate_ = certify(file(), key_.get(), validity, nullptr, key_.get());
}

Authority::~Authority() { std::filesystem::remove_all(folder_); }

Authority::Identity Authority::issue(Validity validity, const std::string& passphrase) {
  const std::string stem = folder_ / std::to_string(++issued_);
  Identity identity{stem + ".pem", stem + ".key"};
  const std::shared_ptr<EVP_PKEY> key = make_key();
  certify(identity.certificate, key.get(), validity, certificate_.get(), key_.get());
  must(PEM_write_bio_PrivateKey(create_file(identity.key).get(), key.get(),
                                passphrase.empty() ? nullptr : EVP_aes_128_cbc(),
                                reinterpret_cast<const unsigned char*>(passphrase.c_str()),
                                static_cast<int>(passphrase.size()), nullptr, nullptr) == 1);
  return identity;
}

Settings Authority::settings(const Settings& more) {
  const Identity identity = issue();
  Settings all{"transports=tls", "tls_certificate=" + identity.certificate, "tls_key=" + identity.key,
               "tls_ca=" + file(), "host_id=" + identity.key};
  all.insert(all.end(), more.begin(), more.end());
  return all;
}

}  // namespace tensorway::test
