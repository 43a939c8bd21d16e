#include "daemon/tuning/record_store.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <map>
#include <tuple>

#include "base/file.h"
#include "base/text.h"
#include "cache/entry.h"
#include "daemon/log.h"

namespace kcd::tuning {
namespace {

constexpr uint32_t kTableVersion = 1;
constexpr size_t kMaxTextBytes = 256;
constexpr size_t kMaxTableBytes = size_t{4} << 20;
constexpr const char* kPublished = "published";
// The year 3000, which leaves room to count on from any time that is accepted.
constexpr int64_t kLatestMicros = 32'503'680'000'000'000;

Digest KeyOf(const std::string& owner) {
  return Sha256().AddField("kcd tuning table").AddField(owner).Finish();
}

absl::StatusOr<Records> ParseTable(const std::string& bytes) {
  v1::TuningTable table;
  if (bytes.size() > kMaxTableBytes || !table.ParseFromString(bytes) || table.version() == 0) {
    return DataLoss("it is not a table of tuning records");
  }
  if (table.version() > kTableVersion) {
    return FailedPrecondition(
        "its tuning records have format version {} but this kcd reads up to {}; upgrade kcd",
        table.version(), kTableVersion);
  }
  for (const v1::TuningRecord& record : table.records()) KCD_RETURN_IF_ERROR(CheckRecord(record));
  return Records(table.records().begin(), table.records().end());
}

std::string SerialiseTable(const Records& records) {
  v1::TuningTable table;
  table.set_version(kTableVersion);
  table.mutable_records()->Add(records.begin(), records.end());
  return table.SerializeAsString();
}

// The latest first. The result does not depend on which of the two holds a record that is not
// fresh.
Records Merge(const Records& known, Records added, bool fresh) {
  const auto order = [](const v1::TuningRecord& record) {
    return std::make_tuple(record.stored_micros(), record.key(), record.device(),
                           record.withdrawn(), record.configuration());
  };
  std::map<std::pair<std::string, std::string>, v1::TuningRecord> merged;
  for (const v1::TuningRecord& record : known) merged[{record.key(), record.device()}] = record;
  const int64_t now = std::chrono::duration_cast<std::chrono::microseconds>(
                          std::chrono::system_clock::now().time_since_epoch())
                          .count();
  for (v1::TuningRecord& record : added) {
    v1::TuningRecord& slot = merged[{record.key(), record.device()}];
    // Another host's clock may be ahead of this one's.
    if (fresh) record.set_stored_micros(std::clamp(slot.stored_micros() + 1, now, kLatestMicros));
    if (fresh || order(record) > order(slot)) slot = std::move(record);
  }
  Records records;
  records.reserve(merged.size());
  for (auto& [name, record] : merged) records.push_back(std::move(record));
  std::ranges::sort(records, std::ranges::greater(), order);
  records.resize(std::min<size_t>(records.size(), kMaxRecords));
  return records;
}

}  // namespace

absl::Status CheckRecord(const v1::TuningRecord& record) {
  if (record.key().size() != 64 ||
      record.key().find_first_not_of("0123456789abcdef") != std::string::npos) {
    return InvalidArgument("key: {} is not 64 lower-case hexadecimal digits", Quoted(record.key()));
  }
  if (record.device().empty()) return InvalidArgument("device: it is empty; name the GPU's model");
  for (const auto& [name, text] :
       {std::pair("device", &record.device()), std::pair("configuration", &record.configuration()),
        std::pair("description", &record.description()),
        std::pair("kcd_version", &record.kcd_version())}) {
    if (text->size() <= kMaxTextBytes) continue;
    return InvalidArgument("{}: it has {} bytes, and the limit is {}", name, text->size(),
                           kMaxTextBytes);
  }
  for (const double seconds : {record.seconds(), record.default_seconds()}) {
    if (seconds < 0 || !std::isfinite(seconds)) return InvalidArgument("{} is not a time", seconds);
  }
  if (record.stored_micros() < 0 || record.stored_micros() > kLatestMicros) {
    return InvalidArgument("stored_micros: {} is not a date", record.stored_micros());
  }
  return absl::OkStatus();
}

absl::StatusOr<Records> RecordStore::Read(const std::string& owner) const {
  if (folder_.empty()) return Records();
  const std::filesystem::path path = folder_ / owner;
  const absl::StatusOr<std::string> entry = ReadFile(path, kMaxTableBytes);
  if (absl::IsNotFound(entry.status())) return Records();
  // One that cannot be read just now may be sound, and so must not be replaced.
  if (!entry.ok() && !absl::IsOutOfRange(entry.status())) return entry.status();
  const absl::StatusOr<std::string> value = entry.ok() ? DecodeEntry(KeyOf(owner), *entry) : entry;
  absl::StatusOr<Records> records = value.ok() ? ParseTable(*value) : value.status();
  if (records.ok()) return records;
  absl::Status why = At(Printable(path.native()), records.status());
  if (absl::IsFailedPrecondition(why)) return why;
  LogWarning("{}; its kernels run untuned until they are tuned again", Message(why));
  return Records();
}

absl::StatusOr<Records> RecordStore::Update(const std::string& owner, Records records,
                                            bool fresh) const {
  if (folder_.empty()) {
    return FailedPrecondition("the daemon has no folder for tuning records; see --cache-dir");
  }
  std::error_code ignored;
  std::filesystem::create_directories(folder_, ignored);
  const UniqueFd lock(open((folder_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!lock) return ErrnoStatus(errno, "cannot write to " + Printable(folder_.native()));
  // Where the file system has no locks, the worst is that a record must be tuned again.
  while (flock(lock.get(), LOCK_EX) != 0 && errno == EINTR) {
  }

  KCD_ASSIGN_OR_RETURN(const Records known, Read(owner));
  Records merged = Merge(known, std::move(records), fresh);
  // Only other hosts need to hear of a withdrawal.
  if (owner != kPublished) std::erase_if(merged, [](const auto& each) { return each.withdrawn(); });
  if (const std::string table = SerialiseTable(merged); table != SerialiseTable(known)) {
    KCD_ASSIGN_OR_RETURN(const std::string entry, EncodeEntry(KeyOf(owner), table));
    KCD_RETURN_IF_ERROR(WriteFileAtomically(folder_ / owner, entry));
  }
  return merged;
}

Records RecordStore::List(std::optional<uid_t> user) const {
  Records listed;
  const auto add = [&](const std::string& owner) {
    for (v1::TuningRecord& record : Read(owner).value_or(Records())) {
      record.set_published(owner == kPublished);
      if (!record.withdrawn()) listed.push_back(std::move(record));
    }
  };
  if (user) add(std::to_string(*user));
  add(kPublished);
  return listed;
}

absl::Status RecordStore::Keep(uid_t user, Records records) const {
  return Update(std::to_string(user), std::move(records), /*fresh=*/true).status();
}

absl::Status RecordStore::Publish(Records records) const {
  KCD_RETURN_IF_ERROR(Update(kPublished, std::move(records), /*fresh=*/true).status());
  return At("published on this host, and on others once the remote cache takes it", Exchange());
}

absl::Status RecordStore::Exchange(bool write_back) const {
  if (!remote_) return absl::OkStatus();
  const Blob theirs = remote_->Get(KeyOf(kPublished));
  absl::StatusOr<Records> records = theirs ? ParseTable(*theirs) : Records();
  if (absl::IsFailedPrecondition(records.status())) return records.status();
  if (!records.ok()) records = Records();
  const std::string before = SerialiseTable(*records);
  KCD_ASSIGN_OR_RETURN(const Records merged,
                       Update(kPublished, *std::move(records), /*fresh=*/false));
  std::string after = SerialiseTable(merged);
  if (after == before || !write_back) return absl::OkStatus();
  remote_->Put(KeyOf(kPublished), MakeBlob(std::move(after)));
  const std::string problem = remote_->Stats().problem;
  return problem.empty() ? absl::OkStatus() : absl::FailedPreconditionError(problem);
}

}  // namespace kcd::tuning
