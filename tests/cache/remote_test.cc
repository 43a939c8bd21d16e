// What the remote cache decides without a server. tests/fleet has the rest.

#include <chrono>
#include <string>
#include <vector>

#include "base/file.h"
#include "cache/breaker.h"
#include "cache/entry.h"
#include "cache/redis_address.h"
#include "cache/remote_entry.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

using namespace std::chrono_literals;
using Secrets = std::vector<std::string>;

TEST_CASE("A remote entry that the first version wrote can still be read") {
  const std::string entry = Must(ReadFile(KCD_SOURCE_DIR "/tests/stored/remote-1.entry", 4096));
  for (const Secrets& secrets : {Secrets{}, Secrets{"another", std::string(32, 's')}}) {
    CHECK(Must(DecodeRemoteEntry(Sha256Of("sample"), entry, secrets)) ==
          "kept " + std::string(100, 'z'));
  }
}

TEST_CASE(
    "A signed entry is refused if any bit of it changes, if it is cut, or under another key") {
  const Secrets secrets = {"secret"};
  const Digest key = Sha256Of("key");
  const std::string entry = Must(EncodeRemoteEntry(key, "value", secrets));
  CHECK(Must(DecodeRemoteEntry(key, entry, secrets)) == "value");
  int accepted = 0;
  for (size_t bit = 0; bit < 8 * entry.size(); ++bit) {
    std::string changed = entry;
    changed[bit / 8] = static_cast<char>(changed[bit / 8] ^ (1 << bit % 8));
    accepted += DecodeRemoteEntry(key, changed, secrets).ok() ? 1 : 0;
    accepted += DecodeRemoteEntry(key, entry.substr(0, bit / 8), {}).ok() ? 1 : 0;
  }
  CHECK(accepted == 0);
  CHECK_THAT(Failure(DecodeRemoteEntry(Digest{}, entry, secrets), absl::StatusCode::kDataLoss),
             Has("another key"));
}

TEST_CASE("A small remote entry cannot make its reader hold a huge value") {
  const std::string huge(kMaxRemoteValueBytes + 1, 'x');
  CHECK_THAT(Failure(EncodeRemoteEntry({}, huge, {})), Has("at most 128 MiB"));
  const std::string header = Must(EncodeRemoteEntry({}, "", {})).substr(0, 44);
  CHECK(DecodeRemoteEntry({}, header + Must(EncodeEntry({}, "small")), {}).ok());
  CHECK_FALSE(DecodeRemoteEntry({}, header + Must(EncodeEntry({}, huge)), {}).ok());
}

TEST_CASE("A URL reads as Redis's own tools read it") {
  const auto read = [](std::string_view url) {
    const RedisAddress address = Must(ParseRedisUrl(url));
    return address.Url() + " " + address.password;
  };
  CHECK(read("redis://cache") == "redis://cache:6379 ");
  CHECK(read(" VALKEYS://a.b-c:1/12\n") == "rediss://a.b-c:1/12 ");
  CHECK(read("redis://[::1]:7000/") == "redis://[::1]:7000 ");
  CHECK(read("redis://10.0.0.1") == "redis://10.0.0.1:6379 ");
  CHECK(read("redis://10.0.0.1.nodes_a.example:1") == "redis://10.0.0.1.nodes_a.example:1 ");
  CHECK(read("redis://me:a+b #?%41@h") == "redis://me:...@h:6379 a+b #?A");
  CHECK(read("redis://secret@h") == "redis://h:6379 secret");
  CHECK(read("redis://:secret@h") == "redis://h:6379 secret");
  CHECK(read("redis://me:a/b@c:d%25%2f@h/0") == "redis://me:...@h:6379 a/b@c:d%/");
}

TEST_CASE("A wrong URL is refused in words that repeat none of it") {
  for (const char* url :
       {"zebra", "http://zebra", "redis://", "redis://:zebra", "redis://me:zebra", "redis://zebra@",
        "redis://h:65536", "redis://h/zebra", "redis://h?password=zebra", "redis://zebra%4@h",
        "redis://zebra%@h", "redis://zebra%zz@h", "redis://[::1", "redis://[::1]x1",
        "redis://zebra,b", "redis://::1"}) {
    INFO(url);
    CHECK_THAT(Failure(ParseRedisUrl(url)), !Has("zebra"));
  }
}

TEST_CASE("One stall leaves the breaker closed, and two in a row open it for ever longer") {
  Breaker breaker;
  const Breaker::Clock::time_point start{1h};
  for (int together = 0; together < 30; ++together) CHECK_FALSE(breaker.Fail(start, start + 1s));
  breaker.Succeed();
  CHECK_FALSE(breaker.Fail(start + 2s, start + 3s));
  CHECK(breaker.Fail(start + 3s, start + 4s));
  CHECK(breaker.open());
  CHECK(breaker.NextPause() == 500ms);
  CHECK(breaker.NextPause() == 1s);

  breaker.Close();
  CHECK_FALSE(breaker.open());
  CHECK(breaker.NextPause() == 2s);
  for (int probe = 0; probe < 100; ++probe) CHECK(breaker.NextPause() <= 30s);
  breaker.Succeed();
  CHECK(breaker.NextPause() == 500ms);
}

}  // namespace
}  // namespace kcd::test
