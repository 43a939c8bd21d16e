#include "daemon/settings/credentials.h"

#include "absl/strings/ascii.h"
#include "base/file.h"
#include "base/text.h"

namespace kcd {
namespace {

// Whoever reads an entry can try keys against its signature at leisure.
constexpr size_t kShortestSigningKey = 32;

template <class T>
absl::StatusOr<T> For(std::string_view flag, absl::StatusOr<T> result) {
  KCD_RETURN_IF_ERROR(At(flag, result.status()));
  return result;
}

// Hosts must agree on it, however their editors saved it.
absl::StatusOr<std::string> ReadSecret(const std::filesystem::path& path) {
  KCD_ASSIGN_OR_RETURN(const std::string bytes, ReadSecretFile(path, size_t{64} << 10));
  std::string secret(absl::StripAsciiWhitespace(DecodeText(bytes).value_or("")));
  if (!secret.empty() && secret.find('\n') == secret.npos) return secret;
  return InvalidArgument("{} must hold one line of text", Printable(path.native()));
}

absl::Status LoadTls(const CredentialFiles& files, Settings& settings) {
  if (files.tls_cert.empty() && files.tls_key.empty() && files.tls_client_ca.empty()) {
    return absl::OkStatus();
  }
  if (files.tls_cert.empty() || files.tls_client_ca.empty()) {
    return InvalidArgument("TLS is always mutual, so it needs both --tls-cert and --tls-client-ca");
  }
  TlsSettings& tls = settings.tls.emplace();
  const char* flags = files.tls_key.empty() ? "--tls-cert" : "--tls-cert and --tls-key";
  KCD_ASSIGN_OR_RETURN(tls.identity, For(flags, ReadTlsIdentity(files.tls_cert, files.tls_key)));
  KCD_ASSIGN_OR_RETURN(tls.client_authorities,
                       For("--tls-client-ca", ReadTlsAuthorities(files.tls_client_ca)));
  return absl::OkStatus();
}

absl::Status LoadRemote(const CredentialFiles& files, RemoteSettings& remote) {
  RedisAddress& address = remote.address;
  if (!files.remote_password.empty()) {
    if (!address.password.empty()) {
      return InvalidArgument(
          "--remote-password-file: the URL has a password too; remove one. A "
          "user with none is written redis://USER:@HOST");
    }
    KCD_ASSIGN_OR_RETURN(address.password,
                         For("--remote-password-file", ReadSecret(files.remote_password)));
  }
  if (!address.tls && !(files.remote_ca.empty() && files.remote_cert.empty())) {
    return InvalidArgument(
        "--remote-ca and --remote-cert are for TLS; start the URL with rediss://");
  }
  if (!files.remote_ca.empty()) {
    KCD_ASSIGN_OR_RETURN(address.authorities,
                         For("--remote-ca", ReadTlsAuthorities(files.remote_ca)));
  }
  if (!files.remote_cert.empty()) {
    KCD_ASSIGN_OR_RETURN(address.identity,
                         For("--remote-cert", ReadTlsIdentity(files.remote_cert, {})));
  }
  for (const std::filesystem::path& file : files.remote_signing_keys) {
    KCD_ASSIGN_OR_RETURN(const std::string secret,
                         For("--remote-signing-key-file", ReadSecret(file)));
    if (secret.size() < kShortestSigningKey) {
      return InvalidArgument(
          "--remote-signing-key-file: {} has under {} characters; make a key with `openssl rand "
          "-hex 32`",
          Printable(file.native()), kShortestSigningKey);
    }
    remote.secrets.push_back(secret);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status LoadCredentials(const CredentialFiles& files, Settings& settings) {
  KCD_RETURN_IF_ERROR(LoadTls(files, settings));
  if (settings.remote.address.host.empty()) return absl::OkStatus();
  KCD_RETURN_IF_ERROR(LoadRemote(files, settings.remote));
  if (!settings.remote.secrets.empty() || settings.remote_trust_writers ||
      settings.remote_trust_host_code) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "--remote-cache: whoever can write there would choose the code that this host runs; give "
      "every host the same --remote-signing-key-file, made with `openssl rand -hex 32`, or pass "
      "--remote-trust-writers (KCD_REMOTE_TRUST_WRITERS=1) if you trust every writer and the "
      "network");
}

}  // namespace kcd
