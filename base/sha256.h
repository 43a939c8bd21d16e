#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct SHA256state_st;  // NOLINT(readability-identifier-naming): OpenSSL names it.

namespace kcd {

using Digest = std::array<uint8_t, 32>;

// An incremental SHA-256, for one thread and one use.
class Sha256 {
 public:
  Sha256();
  ~Sha256();

  Sha256& Add(std::string_view bytes);
  // Adds the length first, so that no two sequences of fields hash the same bytes.
  Sha256& AddField(std::string_view bytes);
  Digest Finish();

 private:
  std::unique_ptr<SHA256state_st> context_;
};

Digest Sha256Of(std::string_view bytes);

// 64 lower-case hexadecimal digits.
std::string Hex(const Digest& digest);

inline std::string_view Bytes(const Digest& digest) {
  return {reinterpret_cast<const char*>(digest.data()), digest.size()};
}

}  // namespace kcd
