// The tuning records that a daemon keeps. Each table is a file in its folder:
//
//   UID            a user's own
//   published      what was published on this host
//   shared-TRUST   that, and what the remote cache has given under one trust
//
// A table is a cache entry (cache/entry.h) whose value is a kcd.v1.TuningTable. Unlike a module it
// cannot be made again without a GPU, so nothing evicts it. Daemons may share the folder. A damaged
// table counts as empty.

#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "cache/store.h"
#include "kcd/v1/tuning.pb.h"

namespace kcd::tuning {

// In a table. Past it, the oldest go.
inline constexpr int kMaxRecords = 2048;

using Records = std::vector<v1::TuningRecord>;

// INVALID_ARGUMENT, with the field, for what no client of any version would write.
absl::Status CheckRecord(const v1::TuningRecord& record);

// Any thread may use it. Every method blocks.
class RecordStore {
 public:
  // `folder` may be the reason why nothing can be stored. `remote` may be null, and `trust` is as
  // RemoteSettings::Trust.
  RecordStore(absl::StatusOr<std::filesystem::path> folder, Store* remote,
              const std::string& trust);

  bool is_shared() const { return remote_ != nullptr; }

  // The user's records, and then the published ones. It never waits for the remote cache.
  absl::StatusOr<Records> List(std::optional<uid_t> user) const;

  // These take records that have passed CheckRecord.
  absl::Status Keep(uid_t user, Records records) const;
  absl::Status Publish(Records records) const;

  // Gives this host and the remote cache each the published records that the other has. Of two for
  // one key the later wins, so hosts that publish at once agree after their next exchange. A
  // write can take far longer than a read, and without `write_back` there is none.
  absl::Status Exchange(bool write_back = true) const;

 private:
  absl::StatusOr<Records> Read(const std::string& table) const;
  absl::StatusOr<Records> ReadPublished() const;
  // Merges the records into the table, and gives it as it then is.
  absl::StatusOr<Records> Update(const std::string& table, Records records) const;

  const absl::StatusOr<std::filesystem::path> folder_;
  Store* const remote_;
  const std::string shared_table_;
};

}  // namespace kcd::tuning
