// The tuning records that a daemon keeps: a table for each user, and one of what is published.
//
// A table is the file FOLDER/UID or FOLDER/published: a cache entry (cache/entry.h) whose value is
// a kcd.v1.TuningTable. Unlike a module it cannot be made again without a GPU, so nothing evicts
// it. Daemons may share the folder. A damaged table counts as empty.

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
  // With an empty `folder` nothing can be stored. `remote` may be null.
  RecordStore(std::filesystem::path folder, Store* remote)
      : folder_(std::move(folder)), remote_(remote) {}

  // The user's records, and then the published ones. It never waits for the remote cache.
  Records List(std::optional<uid_t> user) const;

  // These take records that have passed CheckRecord.
  absl::Status Keep(uid_t user, Records records) const;
  absl::Status Publish(Records records) const;

  // Gives this host and the remote cache each the published records that the other has. Of two for
  // one key the later wins, so hosts that publish at once agree after their next exchange. A
  // write can take far longer than a read, and without `write_back` there is none.
  absl::Status Exchange(bool write_back = true) const;

 private:
  absl::StatusOr<Records> Read(const std::string& owner) const;
  // Gives the table as it then is. Records that are `fresh` replace any, and get the time.
  absl::StatusOr<Records> Update(const std::string& owner, Records records, bool fresh) const;

  const std::filesystem::path folder_;
  Store* const remote_;
};

}  // namespace kcd::tuning
