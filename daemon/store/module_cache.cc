#include "daemon/store/module_cache.h"

#include "base/file.h"
#include "cache/disk_layout.h"
#include "cache/entry.h"
#include "daemon/store/stored.pb.h"

namespace kcd {

ModuleCache::ModuleCache(Store& memory, DiskStore& disk, std::filesystem::path ready,
                         const std::string& trust)
    : memory_(memory), disk_(disk), ready_(std::move(ready)) {
  state::RemoteMark mark;
  mark.set_trust(trust);
  mark_ = mark.SerializeAsString();
}

ModuleCache::Found ModuleCache::Find(const Digest& key, bool remote) {
  if (Blob module = memory_.Get(key)) {
    disk_.NoteUse(key);
    return {std::move(module), v1::SERVED_FROM_MEMORY};
  }
  Blob module = FindOnDisk(key, remote);
  if (!module) module = FindReady(key);
  if (!module) return {};
  memory_.Put(key, module);
  return {std::move(module), v1::SERVED_FROM_DISK};
}

Blob ModuleCache::FindOnDisk(const Digest& key, bool remote) {
  Blob module = disk_.Get(key);
  state::RemoteMark mark;
  if (!module || !mark.ParseFromString(*module)) return nullptr;
  if (mark.trust().empty()) return module;
  if (!remote || !module->ends_with(mark_)) return nullptr;
  return MakeBlob(module->substr(0, module->size() - mark_.size()));
}

Blob ModuleCache::FindReady(const Digest& key) {
  const absl::StatusOr<std::string> entry = ReadFile(PathOfEntry(ready_, key), kMaxEntryBytes);
  absl::StatusOr<std::string> value = entry.ok() ? DecodeEntry(key, *entry) : entry.status();
  if (!value.ok()) return nullptr;
  Blob module = MakeBlob(*std::move(value));
  // An export of the cache then has all that was used.
  disk_.Put(key, module);
  return module;
}

void ModuleCache::Keep(const Digest& key, const Blob& module, v1::ServedFrom from) {
  disk_.Put(key, from == v1::SERVED_FROM_REMOTE ? MakeBlob(*module + mark_) : module);
  memory_.Put(key, module);
}

}  // namespace kcd
