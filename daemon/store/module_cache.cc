#include "daemon/store/module_cache.h"

#include "daemon/store/stored.pb.h"

namespace kcd {

ModuleCache::ModuleCache(Store& memory, DiskStore& disk, const std::string& trust)
    : memory_(memory), disk_(disk) {
  state::RemoteMark mark;
  mark.set_trust(trust);
  mark_ = mark.SerializeAsString();
}

ModuleCache::Found ModuleCache::Find(const Digest& key, bool remote) {
  if (Blob module = memory_.Get(key)) {
    disk_.NoteUse(key);
    return {std::move(module), v1::SERVED_FROM_MEMORY};
  }
  Blob module = disk_.Get(key);
  state::RemoteMark mark;
  if (!module || !mark.ParseFromString(*module)) return {};
  if (!mark.trust().empty()) {
    if (!remote || !module->ends_with(mark_)) return {};
    module = MakeBlob(module->substr(0, module->size() - mark_.size()));
  }
  memory_.Put(key, module);
  return {std::move(module), v1::SERVED_FROM_DISK};
}

void ModuleCache::Keep(const Digest& key, const Blob& module, v1::ServedFrom from) {
  disk_.Put(key, from == v1::SERVED_FROM_REMOTE ? MakeBlob(*module + mark_) : module);
  memory_.Put(key, module);
}

}  // namespace kcd
