#include "client/cpp/tuning/records.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <ranges>

namespace kcd::client {
namespace {

struct Known {
  v1::TuningRecord record;
  Origin origin;
  uint64_t epoch;
  bool used;
};

struct Book {
  std::mutex mutex;
  // By key and device, the oldest first.
  std::map<std::pair<std::string, std::string>, std::vector<Known>> histories;
  std::atomic<uint64_t> epoch = 0;
};

Book& TheBook() {
  static auto* const book = new Book;
  return *book;
}

}  // namespace

void AddTuningRecords(const std::vector<v1::TuningRecord>& records, Origin origin) {
  if (records.empty()) return;
  Book& book = TheBook();
  const std::scoped_lock lock(book.mutex);
  const uint64_t epoch = ++book.epoch;
  const bool own = origin == Origin::kThisProcess;
  for (const v1::TuningRecord& record : records) {
    if (record.withdrawn()) continue;
    std::vector<Known>& history = book.histories[{record.key(), record.device()}];
    if (own || history.empty() || (origin > history.back().origin && !history.back().used)) {
      history.push_back({record, origin, epoch, own});
    }
  }
}

std::vector<v1::TuningRecord> UsedTuningRecords() {
  Book& book = TheBook();
  const std::scoped_lock lock(book.mutex);
  std::vector<v1::TuningRecord> used;
  for (const auto& [name, history] : book.histories) {
    const auto last = std::find_if(history.rbegin(), history.rend(), std::mem_fn(&Known::used));
    if (last != history.rend()) used.push_back(last->record);
  }
  return used;
}

uint64_t TuningEpoch() { return TheBook().epoch; }

std::optional<v1::TuningRecord> UseTuningRecord(const std::string& key, const std::string& device,
                                                uint64_t epoch) {
  Book& book = TheBook();
  const std::scoped_lock lock(book.mutex);
  const auto found = book.histories.find({key, device});
  if (found == book.histories.end()) return std::nullopt;
  for (Known& known : std::views::reverse(found->second)) {
    if (known.epoch > epoch) continue;
    known.used = true;
    return known.record;
  }
  return std::nullopt;
}

}  // namespace kcd::client
