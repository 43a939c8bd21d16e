#include "client/cpp/tuning/records.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <ranges>

namespace kcd::client {
namespace {

struct Entry {
  v1::TuningRecord record;
  Origin origin;
  uint64_t epoch;
  bool used;
};

struct RecordTable {
  std::mutex mutex;
  // By key and device, the oldest first.
  std::map<std::pair<std::string, std::string>, std::vector<Entry>> histories;
  std::atomic<uint64_t> epoch = 0;
};

RecordTable& ProcessRecords() {
  static auto* const table = new RecordTable;
  return *table;
}

}  // namespace

void AddTuningRecords(const std::vector<v1::TuningRecord>& records, Origin origin) {
  if (records.empty()) return;
  RecordTable& table = ProcessRecords();
  const std::scoped_lock lock(table.mutex);
  const uint64_t epoch = ++table.epoch;
  const bool own = origin == Origin::kThisProcess;
  for (const v1::TuningRecord& record : records) {
    if (record.withdrawn()) continue;
    std::vector<Entry>& history = table.histories[{record.key(), record.device()}];
    if (own || history.empty() || (origin > history.back().origin && !history.back().used)) {
      history.push_back({record, origin, epoch, own});
    }
  }
}

std::vector<v1::TuningRecord> UsedTuningRecords() {
  RecordTable& table = ProcessRecords();
  const std::scoped_lock lock(table.mutex);
  std::vector<v1::TuningRecord> used;
  for (const auto& [name, history] : table.histories) {
    const auto last = std::find_if(history.rbegin(), history.rend(), std::mem_fn(&Entry::used));
    if (last != history.rend()) used.push_back(last->record);
  }
  return used;
}

uint64_t TuningEpoch() { return ProcessRecords().epoch; }

std::optional<v1::TuningRecord> UseTuningRecord(const std::string& key, const std::string& device,
                                                uint64_t epoch) {
  RecordTable& table = ProcessRecords();
  const std::scoped_lock lock(table.mutex);
  const auto found = table.histories.find({key, device});
  if (found == table.histories.end()) return std::nullopt;
  for (Entry& entry : std::views::reverse(found->second)) {
    if (entry.epoch > epoch) continue;
    entry.used = true;
    return entry.record;
  }
  return std::nullopt;
}

}  // namespace kcd::client
