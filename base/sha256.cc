// OpenSSL prefers its EVP functions, but those depend on its configuration and take locks, which a
// forked child can inherit from any thread that uses OpenSSL. These cannot fail and take none.
#define OPENSSL_SUPPRESS_DEPRECATED

#include "base/sha256.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/sha.h>

#include <bit>

namespace kcd {

static_assert(std::endian::native == std::endian::little, "kcd's formats are little-endian");

Sha256::Sha256() : context_(std::make_unique<SHA256_CTX>()) { SHA256_Init(context_.get()); }

Sha256::~Sha256() = default;

Sha256& Sha256::Add(std::string_view bytes) {
  SHA256_Update(context_.get(), bytes.data(), bytes.size());
  return *this;
}

Sha256& Sha256::AddField(std::string_view bytes) {
  const uint64_t length = bytes.size();
  return Add({reinterpret_cast<const char*>(&length), sizeof length}).Add(bytes);
}

Digest Sha256::Finish() {
  Digest digest{};
  SHA256_Final(digest.data(), context_.get());
  return digest;
}

Digest Sha256Of(std::string_view bytes) { return Sha256().Add(bytes).Finish(); }

std::string Hex(const Digest& digest) { return fmt::format("{:02x}", fmt::join(digest, "")); }

}  // namespace kcd
