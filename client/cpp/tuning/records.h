// The tuning records that this process knows of. Any thread may use these, and none calls a daemon.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kcd/v1/tuning.pb.h"

namespace kcd::client {

// Where records for the same key and device differ, the last of these origins wins.
enum class Origin : uint8_t { kDaemon, kBundle, kThisProcess };

// The records serve the kernels that are compiled from now on. Of a daemon's or a bundle's records
// for one key and device the first counts, and none replaces one that the process has used.
void AddTuningRecords(const std::vector<v1::TuningRecord>& records, Origin origin);

// The records that a kernel has followed, or that the process has made.
std::vector<v1::TuningRecord> UsedTuningRecords();

// A counter that rises whenever records are added. It is 0 until there are any.
uint64_t TuningEpoch();

// The record that was in force at `epoch`, which then counts as used.
std::optional<v1::TuningRecord> UseTuningRecord(const std::string& key, const std::string& device,
                                                uint64_t epoch);

}  // namespace kcd::client
