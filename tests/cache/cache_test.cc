#include <sys/stat.h>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <random>
#include <thread>
#include <vector>

#include "base/file.h"
#include "cache/disk_layout.h"
#include "cache/disk_store.h"
#include "cache/entry.h"
#include "cache/memory_store.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kRoomy = uint64_t{1} << 30;

Digest Key(int number) { return Sha256Of(std::to_string(number)); }

// It does not compress, so its entry's size is known.
Blob Noise(int seed, size_t bytes = 1000) {
  std::mt19937 random(seed);
  std::string noise(bytes, '\0');
  for (char& byte : noise) byte = static_cast<char>(random());
  return MakeBlob(noise);
}

bool Holds(Store& store, int number) {
  const Blob value = store.Get(Key(number));
  return value && *value == *Noise(number);
}

fs::path FileOf(const ScratchFolder& folder, int number) {
  const std::string name = Hex(Key(number));
  return folder / name.substr(0, 2) / name.substr(2);
}

DiskThreads& Threads() {
  static DiskThreads threads;
  return threads;
}

// A store with a quota of its own.
struct Disk {
  Disk(const fs::path& folder, uint64_t capacity, DiskStore::OnHealthChange on_health = nullptr)
      : quota(capacity, {folder}), store(folder, quota, Threads(), std::move(on_health)) {}

  DiskQuota quota;
  DiskStore store;
};

// What a small entry takes on this file system, with a folder of its own.
uint64_t BytesOfEntry() {
  const ScratchFolder folder;
  Disk(folder.path(), kRoomy).store.Put(Key(0), Noise(0));
  return BytesUnder(FileOf(folder, 0).parent_path());
}

TEST_CASE("An entry gives back its value, whatever its size") {
  const Blob value = Noise(1, GENERATE(0, 1, 300000));
  CHECK(Must(DecodeEntry(Key(1), Must(EncodeEntry(Key(1), *value)))) == *value);
}

TEST_CASE("An entry that is cut at any length, or has any bit flipped, is caught") {
  const std::string entry = Must(EncodeEntry(Key(1), *Noise(1, 200)));
  for (size_t at = 0; at < entry.size(); ++at) {
    REQUIRE(absl::IsDataLoss(DecodeEntry(Key(1), entry.substr(0, at)).status()));
    for (int bit = 0; bit < 8; ++bit) {
      std::string flipped = entry;
      flipped[at] = static_cast<char>(flipped[at] ^ (1 << bit));
      REQUIRE(absl::IsDataLoss(DecodeEntry(Key(1), flipped).status()));
    }
  }
  CHECK_FALSE(DecodeEntry(Key(1), entry + '\0').ok());
  CHECK_THAT(Failure(DecodeEntry(Key(2), entry), absl::StatusCode::kDataLoss), Has("another key"));
}

TEST_CASE("An entry that the first version wrote can still be read") {
  const std::string entry = Must(ReadFile(KCD_SOURCE_DIR "/tests/stored/cache-1.entry", 4096));
  CHECK(Must(DecodeEntry(Sha256Of("sample"), entry)) == "kept " + std::string(100, 'z'));
}

TEST_CASE("Memory forgets what was used least recently") {
  MemoryStore store(3 * (1000 + MemoryStore::kEntryOverhead));
  for (const int number : {1, 2, 3}) store.Put(Key(number), Noise(number));
  CHECK(Holds(store, 1));
  store.Put(Key(4), Noise(4));
  CHECK_FALSE(Holds(store, 2));
  for (const int number : {1, 3, 4}) CHECK(Holds(store, number));
  CHECK(store.Stats().hits == 4);
  CHECK(store.Stats().bytes == store.Stats().capacity_bytes);
}

TEST_CASE("A value too large for a store pushes nothing out") {
  const ScratchFolder folder;
  MemoryStore memory(5000);
  Disk disk(folder.path(), 3 * BytesOfEntry());
  for (Store* store : std::vector<Store*>{&memory, &disk.store}) {
    store->Put(Key(1), Noise(1));
    store->Put(Key(2), Noise(2, 6000 + disk.quota.capacity_bytes()));
    disk.quota.Sweep();
    CHECK(Holds(*store, 1));
    CHECK(store->Get(Key(2)) == nullptr);
  }
}

TEST_CASE("Storing a key again replaces its value and counts once") {
  const ScratchFolder folder;
  MemoryStore memory(kRoomy);
  Disk disk(folder.path(), kRoomy);
  for (Store* store : std::vector<Store*>{&memory, &disk.store}) {
    store->Put(Key(1), Noise(7, 50000));
    store->Put(Key(1), Noise(1));
    disk.quota.Sweep();
    CHECK(Holds(*store, 1));
    CHECK(store->Stats().entries == 1);
  }
  CHECK(memory.Stats().bytes < 2000);
  CHECK(disk.store.Stats().bytes == BytesUnder(folder.path()));
}

TEST_CASE("The disk evicts by last use, across restarts") {
  const ScratchFolder folder;
  {
    auto [quota, store] = Disk(folder.path(), kRoomy);
    for (int number = 0; number < 10; ++number) store.Put(Key(number), Noise(number));
    CHECK(Holds(store, 0));
  }
  auto [quota, smaller] = Disk(folder.path(), 4 * BytesOfEntry());
  quota.Sweep();
  for (int number = 0; number < 10; ++number) {
    CHECK(Holds(smaller, number) == (number == 0 || number >= 8));
  }
  CHECK(smaller.Stats().entries == 3);
  CHECK(smaller.Stats().bytes == BytesUnder(folder.path()));
}

TEST_CASE("Stores under one quota are evicted in one order, beside what it only counts") {
  const ScratchFolder folder;
  fs::create_directory(folder / "kept");
  Must(WriteFileAtomically(folder / "kept/file", *Noise(0, 10 * BytesOfEntry())));
  DiskQuota quota(20 * BytesOfEntry(), {folder / "even", folder / "odd"}, {folder / "kept"});
  DiskStore even(folder / "even", quota, Threads()), odd(folder / "odd", quota, Threads());
  const auto store_of = [&](int number) -> Store& { return number % 2 == 0 ? even : odd; };
  for (int number = 0; number < 40; ++number) store_of(number).Put(Key(number), Noise(number));
  quota.Sweep();

  const uint64_t kept = even.Stats().entries + odd.Stats().entries;
  CHECK(kept >= 5);
  for (int number = 0; number < 40; ++number) {
    CHECK(Holds(store_of(number), number) == std::cmp_greater_equal(number, 40 - kept));
  }
  CHECK(fs::exists(folder / "kept/file"));
  CHECK(BytesUnder(folder.path()) - StatFile(folder.path())->bytes <= quota.capacity_bytes());
}

TEST_CASE("Stores that share a folder read whole values and bring it to size unasked") {
  const uint64_t capacity = 20 * BytesOfEntry();
  const ScratchFolder folder;
  Disk one(folder.path(), capacity), other(folder.path(), capacity);
  DiskStore &first = one.store, &second = other.store;
  std::atomic<int> wrong = 0;
  {
    std::vector<std::jthread> threads;
    for (DiskStore* store : {&first, &second, &first, &second}) {
      threads.emplace_back([&, store] {
        for (int number = 0; number < 200; ++number) {
          store->Put(Key(number), Noise(number));
          const Blob value = store->Get(Key(number));
          if (value && *value != *Noise(number)) ++wrong;
        }
      });
    }
  }
  CHECK(wrong == 0);
  CHECK(first.Stats().hits + second.Stats().hits > 0);
  // Each may have written a tenth of the capacity since the other last looked.
  const uint64_t bound = capacity + 2 * capacity / 10;
  // A count that meets a sweep is cut short, so one is believed only when the next agrees.
  uint64_t bytes = UINT64_MAX;
  for (int i = 0; i < 6000; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    const uint64_t before = std::exchange(bytes, BytesUnder(folder.path()));
    if (before == bytes && bytes <= bound) break;
  }
  CHECK(bytes <= bound);
}

TEST_CASE("Whatever stands in an entry's place is a miss, and then is replaced") {
  const ScratchFolder folder;
  auto [quota, store] = Disk(folder.path(), kRoomy);
  store.Put(Key(1), Noise(1));
  store.Put(Key(2), Noise(2));
  const fs::path file = FileOf(folder, 1);
  SECTION("a cut file") { fs::resize_file(file, 500); }
  SECTION("another entry") {
    fs::copy_file(FileOf(folder, 2), file, fs::copy_options::overwrite_existing);
  }
  SECTION("a pipe") {
    fs::remove(file);
    REQUIRE(mkfifo(file.c_str(), 0600) == 0);
  }
  SECTION("a link") {
    fs::remove(file);
    fs::create_symlink(FileOf(folder, 2), file);
  }
  CHECK(store.Get(Key(1)) == nullptr);
  store.Put(Key(1), Noise(1));
  CHECK(Holds(store, 1));
  CHECK(Holds(store, 2));
}

TEST_CASE("A sweep removes abandoned temporary files, and nothing that is not the cache's") {
  const ScratchFolder folder;
  fs::create_directories(folder / "ab");
  fs::create_directories(folder / "photos");
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(2);
  for (const char* name :
       {"ab/.tmp-0123456789abcdef", "ab/notes.txt", "photos/.tmp-0123456789abcdef", "notes.txt"}) {
    Must(WriteFileAtomically(folder / name, "text"));
    fs::last_write_time(folder / name, long_ago);
  }
  Must(WriteFileAtomically(folder / "ab/.tmp-fedcba9876543210", "text"));

  Disk(folder.path(), 0).quota.Sweep();
  CHECK_FALSE(fs::exists(folder / "ab/.tmp-0123456789abcdef"));
  for (const char* name :
       {"ab/.tmp-fedcba9876543210", "ab/notes.txt", "photos/.tmp-0123456789abcdef", "notes.txt"}) {
    CHECK(fs::exists(folder / name));
  }
}

TEST_CASE("A disk that fails is reported once, and storing resumes by itself") {
  const ScratchFolder folder;
  Must(WriteFileAtomically(folder / "blocked", ""));
  std::vector<bool> health;
  auto [quota, store] = Disk(folder / "blocked/cache", kRoomy,
                             [&](const absl::Status& status) { health.push_back(status.ok()); });
  store.Put(Key(1), Noise(1));
  store.Put(Key(2), Noise(2));
  CHECK_THAT(store.Stats().problem, Has("blocked/cache"));

  fs::remove(folder / "blocked");
  store.Put(Key(3), Noise(3));
  CHECK(Holds(store, 3));
  CHECK(store.Stats().problem.empty());
  CHECK(health == std::vector{false, true});
  CHECK(fs::status(folder / "blocked/cache").permissions() == fs::perms::owner_all);
}

}  // namespace
}  // namespace kcd::test
