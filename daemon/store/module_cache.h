#pragma once

#include <filesystem>
#include <string>

#include "cache/disk_store.h"
#include "kcd/v1/service.pb.h"

namespace kcd {

// Compiled modules by their keys, in memory and on disk. Any thread may call it.
//
// The disk outlives the daemon's settings, so a module from the remote cache is stored there with
// the trust that it was taken under. To a daemon with another trust, it is a miss.
class ModuleCache {
 public:
  // `ready` is a folder of entries that were installed with kcd (scripts/ready.py), and need not
  // exist. `trust` is as RemoteSettings::Trust.
  ModuleCache(Store& memory, DiskStore& disk, std::filesystem::path ready,
              const std::string& trust);

  struct Found {
    // Null for a miss.
    Blob module;
    v1::ServedFrom from = v1::SERVED_FROM_UNSPECIFIED;
  };
  // Unless `remote`, a module from the remote cache is a miss under any trust.
  Found Find(const Digest& key, bool remote);
  // It never waits for the disk. Null for a miss.
  Blob FindInMemory(const Digest& key) { return memory_.Get(key); }

  void Keep(const Digest& key, const Blob& module, v1::ServedFrom from);

 private:
  Blob FindOnDisk(const Digest& key, bool remote);
  Blob FindReady(const Digest& key);

  Store& memory_;
  DiskStore& disk_;
  std::filesystem::path ready_;
  // A serialised RemoteMark.
  std::string mark_;
};

}  // namespace kcd
