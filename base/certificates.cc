#include "base/certificates.h"

#include <openssl/err.h>
#include <openssl/pem.h>

#include <memory>

#include "base/file.h"
#include "base/text.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::string> ReadPem(const fs::path& path) {
  KCD_ASSIGN_OR_RETURN(const std::string bytes, ReadSecretFile(path, size_t{4} << 20));
  absl::StatusOr<std::string> text = DecodeText(bytes);
  if (text.ok()) return text;
  return InvalidArgument("{} is not PEM; convert it with `openssl x509` or `openssl pkey`",
                         Printable(path.native()));
}

// The first of its kind in `pem`, or null.
template <class T>
auto Parse(const std::string& pem, T* (*read)(BIO*, T**, pem_password_cb*, void*),
           void (*release)(T*)) {
  const std::unique_ptr<BIO, void (*)(BIO*)> source(
      BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free_all);
  // Or else OpenSSL asks the terminal.
  const auto no_passphrase = [](char*, int, int, void*) { return -1; };
  std::unique_ptr<T, void (*)(T*)> parsed(read(source.get(), nullptr, no_passphrase, nullptr),
                                          release);
  ERR_clear_error();
  return parsed;
}

absl::Status NoCertificateIn(const fs::path& path) {
  return InvalidArgument("{} holds no certificate; one starts with -----BEGIN CERTIFICATE-----",
                         Printable(path.native()));
}

}  // namespace

absl::StatusOr<TlsIdentity> ReadTlsIdentity(const fs::path& certificate, const fs::path& key) {
  const fs::path& key_file = key.empty() ? certificate : key;
  TlsIdentity identity;
  KCD_ASSIGN_OR_RETURN(identity.chain, ReadPem(certificate));
  KCD_ASSIGN_OR_RETURN(identity.key, ReadPem(key_file));
  const auto own = Parse(identity.chain, PEM_read_bio_X509, X509_free);
  if (!own) return NoCertificateIn(certificate);
  const auto secret = Parse(identity.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!secret) {
    return InvalidArgument(
        "{} holds no private key, or one that needs a passphrase; name the key's file, or take the "
        "passphrase off with `openssl pkey`",
        Printable(key_file.native()));
  }
  const std::string name = Printable(certificate.native());
  const bool paired = X509_check_private_key(own.get(), secret.get()) == 1;
  ERR_clear_error();
  if (!paired) {
    return InvalidArgument("the key in {} is not that of the first certificate in {}",
                           Printable(key_file.native()), name);
  }
  if (X509_cmp_current_time(X509_get0_notAfter(own.get())) < 0) {
    return InvalidArgument("the certificate {} has expired; have it renewed", name);
  }
  if (X509_cmp_current_time(X509_get0_notBefore(own.get())) > 0) {
    return InvalidArgument("the certificate {} is not valid yet; check this host's clock", name);
  }
  return identity;
}

absl::StatusOr<std::string> ReadTlsAuthorities(const fs::path& path) {
  KCD_ASSIGN_OR_RETURN(std::string pem, ReadPem(path));
  if (!Parse(pem, PEM_read_bio_X509, X509_free)) return NoCertificateIn(path);
  return pem;
}

}  // namespace kcd
