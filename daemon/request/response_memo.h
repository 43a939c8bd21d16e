#pragma once

#include <string>
#include <string_view>

#include "cache/store.h"
#include "daemon/runtime/clock.h"

namespace kcd {

// Whole responses, by the bytes of their requests. Equal bytes are equal requests, call options
// included. Equal requests need not have equal bytes, which costs a planning and nothing else. Any
// thread may call it.
//
// A response is recalled only in the hour in which it was made. Its modules are then looked up
// again, which tells the disk that they are still in use.
class ResponseMemo {
 public:
  explicit ResponseMemo(Store& memory) : memory_(memory) {}

  static Digest KeyOf(std::string_view request) {
    return Sha256().AddField("response").AddField(request).Finish();
  }

  // Null for a miss.
  Blob Recall(const Digest& key) const { return memory_.Get(ForThisHour(key)); }
  void Keep(const Digest& key, const Blob& response) const {
    memory_.Put(ForThisHour(key), response);
  }

 private:
  static Digest ForThisHour(const Digest& key) {
    const auto hour = std::chrono::floor<std::chrono::hours>(Clock::now().time_since_epoch());
    return Sha256().AddField(Hex(key)).AddField(std::to_string(hour.count())).Finish();
  }

  Store& memory_;
};

}  // namespace kcd
