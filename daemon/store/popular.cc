#include "daemon/store/popular.h"

#include <algorithm>
#include <utility>

#include "daemon/store/stored.pb.h"

namespace kcd {
namespace {

// The spare room is where a new request gathers uses before it must compete with the old.
constexpr size_t kCounted = 4 * PopularRequests::kKept;

Digest ListKey() { return Sha256Of("popular requests"); }

}  // namespace

PopularRequests::PopularRequests(Store& store, std::string build)
    : store_(store), build_(std::move(build)), built_by_(build_) {
  state::PopularList list;
  const Blob saved = store_.Get(ListKey());
  if (!saved || !list.ParseFromString(*saved)) return;
  built_by_ = list.built_by();
  for (const state::PopularList::Entry& entry : list.entries()) {
    Digest key{};
    entry.key().copy(reinterpret_cast<char*>(key.data()), key.size());
    table_[key] = {entry.request(), entry.uses()};
  }
}

void PopularRequests::NoteUse(const Digest& key, std::string_view request) {
  if (request.size() > kMaxRequestBytes) return;
  const std::lock_guard lock(mutex_);
  if (table_.size() >= kCounted && !table_.contains(key)) {
    // Halving lets the favourites of the past fade.
    Table kept;
    for (const auto entry : MostUsed(kKept)) {
      kept[entry->first] = {entry->second.request, (entry->second.uses + 1) / 2};
    }
    table_ = std::move(kept);
  }
  Usage& usage = table_[key];
  if (usage.uses++ == 0) usage.request = request;
  changed_ = true;
}

std::vector<std::string> PopularRequests::Stale() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> requests;
  if (built_by_ == build_) return requests;
  for (const auto entry : MostUsed(kKept)) {
    if (entry->second.uses > 1) requests.push_back(entry->second.request);
  }
  return requests;
}

void PopularRequests::MarkRebuilt() {
  const std::lock_guard lock(mutex_);
  changed_ |= std::exchange(built_by_, build_) != build_;
}

void PopularRequests::Save() {
  std::unique_lock lock(mutex_);
  if (!std::exchange(changed_, false)) return;
  state::PopularList list;
  list.set_built_by(built_by_);
  for (const auto entry : MostUsed(kKept)) {
    state::PopularList::Entry& saved = *list.add_entries();
    saved.set_key(std::string(Bytes(entry->first)));
    saved.set_request(entry->second.request);
    saved.set_uses(entry->second.uses);
  }
  lock.unlock();
  store_.Put(ListKey(), MakeBlob(list.SerializeAsString()));
}

std::vector<PopularRequests::Table::const_iterator> PopularRequests::MostUsed(size_t count) const {
  std::vector<Table::const_iterator> entries;
  entries.reserve(table_.size());
  for (auto entry = table_.begin(); entry != table_.end(); ++entry) entries.push_back(entry);
  std::ranges::sort(entries, std::greater(), [](auto entry) { return entry->second.uses; });
  entries.resize(std::min(count, entries.size()));
  return entries;
}

}  // namespace kcd
