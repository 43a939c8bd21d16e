#include "cache/remote_entry.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include <algorithm>

#include "cache/entry.h"

namespace kcd {
namespace {

// The magic number and the version.
constexpr std::string_view kPreamble("\x89KCR\r\n\x1a\n\1\0\0\0", 12);
constexpr size_t kHeaderBytes = kPreamble.size() + sizeof(Digest);

absl::StatusOr<Digest> Signature(const std::string& secret, std::string_view inner) {
  const std::string covered = std::string(kPreamble).append(inner);
  Digest signature{};
  if (!HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
            reinterpret_cast<const unsigned char*>(covered.data()), covered.size(),
            signature.data(), nullptr)) {
    return absl::InternalError("OpenSSL cannot compute an HMAC");
  }
  return signature;
}

}  // namespace

absl::StatusOr<std::string> EncodeRemoteEntry(const Digest& key, std::string_view value,
                                              std::span<const std::string> secrets) {
  KCD_ASSIGN_OR_RETURN(const std::string inner, EncodeEntry(key, value));
  if (value.size() > kMaxRemoteValueBytes || kHeaderBytes + inner.size() > kMaxRemoteEntryBytes) {
    return InvalidArgument("an entry holds at most {} MiB, and {} MiB once it is compressed",
                           kMaxRemoteValueBytes >> 20, kMaxRemoteEntryBytes >> 20);
  }
  Digest signature{};
  if (!secrets.empty()) {
    KCD_ASSIGN_OR_RETURN(signature, Signature(secrets.front(), inner));
  }
  return std::string(kPreamble).append(Bytes(signature)).append(inner);
}

absl::StatusOr<std::string> DecodeRemoteEntry(const Digest& key, std::string_view entry,
                                              std::span<const std::string> secrets) {
  if (entry.size() < kHeaderBytes || !entry.starts_with(kPreamble)) {
    return DataLoss("it is damaged, or is not an entry of format 1");
  }
  const std::string_view claimed = entry.substr(kPreamble.size(), sizeof(Digest));
  const std::string_view inner = entry.substr(kHeaderBytes);
  const auto made_it = [&](const std::string& secret) {
    const absl::StatusOr<Digest> right = Signature(secret, inner);
    return right.ok() && CRYPTO_memcmp(right->data(), claimed.data(), claimed.size()) == 0;
  };
  if (!secrets.empty() && std::ranges::none_of(secrets, made_it)) {
    return absl::DataLossError(claimed == Bytes(Digest{})
                                   ? "it is not signed"
                                   : "it is damaged, or is signed with another key");
  }
  return DecodeEntry(key, inner, kMaxRemoteValueBytes);
}

}  // namespace kcd
