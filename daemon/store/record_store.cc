#include "daemon/store/record_store.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <tuple>

#include "base/file.h"
#include "base/private_folder.h"
#include "base/text.h"
#include "cache/entry.h"
#include "daemon/runtime/log.h"

namespace kcd::tuning {
namespace {

constexpr uint32_t kTableVersion = 1;
constexpr size_t kMaxTextBytes = 256;
constexpr size_t kMaxTableBytes = size_t{4} << 20;
constexpr const char* kPublished = "published";
constexpr std::chrono::seconds kLockLimit{5};
// The year 3000, which leaves room to count on from any time that is accepted.
constexpr int64_t kLatestMicros = 32'503'680'000'000'000;

Digest KeyOf(const std::string& table) {
  return Sha256().AddField("kcd tuning table").AddField(table).Finish();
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

using Name = std::pair<std::string, std::string>;
Name NameOf(const v1::TuningRecord& record) { return {record.key(), record.device()}; }

// Gives each record the time, and one that is later than that of any that it replaces: another
// host's clock may be ahead of this one's.
Records Stamped(Records records, const Records& known) {
  std::map<Name, int64_t> latest;
  for (const v1::TuningRecord& record : known) latest[NameOf(record)] = record.stored_micros();
  const int64_t now = std::chrono::duration_cast<std::chrono::microseconds>(
                          std::chrono::system_clock::now().time_since_epoch())
                          .count();
  for (v1::TuningRecord& record : records) {
    int64_t& time = latest[NameOf(record)];
    time = std::clamp(time + 1, now, kLatestMicros);
    record.set_stored_micros(time);
  }
  return records;
}

// The latest first. The result does not depend on which of the two holds a record.
Records Merge(const Records& known, Records added) {
  const auto order = [](const v1::TuningRecord& record) {
    return std::make_tuple(record.stored_micros(), record.key(), record.device(),
                           record.withdrawn(), record.configuration());
  };
  std::map<Name, v1::TuningRecord> merged;
  for (const v1::TuningRecord& record : known) merged[NameOf(record)] = record;
  for (v1::TuningRecord& record : added) {
    v1::TuningRecord& slot = merged[NameOf(record)];
    if (order(record) > order(slot)) slot = std::move(record);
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

RecordStore::RecordStore(absl::StatusOr<std::filesystem::path> folder, Store* remote,
                         const std::string& trust)
    : folder_(std::move(folder)), remote_(remote), shared_table_("shared-" + trust) {}

absl::StatusOr<Records> RecordStore::Read(const std::string& table) const {
  if (!folder_.ok()) return Records();
  const std::filesystem::path path = *folder_ / table;
  const absl::StatusOr<std::string> entry = ReadOwnFile(path, kMaxTableBytes);
  if (absl::IsNotFound(entry.status())) return Records();
  // One that cannot be read just now may be sound, and so must not be replaced.
  if (!entry.ok() && !absl::IsOutOfRange(entry.status())) return entry.status();
  const absl::StatusOr<std::string> value = entry.ok() ? DecodeEntry(KeyOf(table), *entry) : entry;
  absl::StatusOr<Records> records = value.ok() ? ParseTable(*value) : value.status();
  if (records.ok()) return records;
  absl::Status why = At(Printable(path.native()), records.status());
  if (absl::IsFailedPrecondition(why)) return why;
  LogWarning("{}; its kernels run untuned until they are tuned again", Message(why));
  return Records();
}

absl::StatusOr<Records> RecordStore::ReadPublished() const {
  KCD_ASSIGN_OR_RETURN(const Records here, Read(kPublished));
  KCD_ASSIGN_OR_RETURN(Records shared, remote_ ? Read(shared_table_) : Records());
  return Merge(here, std::move(shared));
}

absl::StatusOr<Records> RecordStore::Update(const std::string& table, Records records) const {
  if (!folder_.ok()) {
    return FailedPrecondition("the daemon cannot keep tuning records ({}); see --cache-dir",
                              Printable(Message(folder_.status())));
  }
  KCD_RETURN_IF_ERROR(MakePrivateFolders(*folder_));
  KCD_RETURN_IF_ERROR(KeepPrivate(*folder_));
  const std::filesystem::path lock_path = *folder_ / "lock";
  KCD_ASSIGN_OR_RETURN(const UniqueFd lock, OpenPrivateFile(lock_path));
  if (!LockWithin(lock.get(), kLockLimit)) {
    return FailedPrecondition(
        "another daemon keeps {} locked, and may be suspended; resume or end it, and try again",
        Printable(lock_path.native()));
  }

  KCD_ASSIGN_OR_RETURN(const Records known, Read(table));
  Records merged = Merge(known, std::move(records));
  // Only other hosts need to hear of a withdrawal.
  if (table != kPublished && table != shared_table_) {
    std::erase_if(merged, [](const auto& each) { return each.withdrawn(); });
  }
  if (const std::string bytes = SerialiseTable(merged); bytes != SerialiseTable(known)) {
    KCD_ASSIGN_OR_RETURN(const std::string entry, EncodeEntry(KeyOf(table), bytes));
    KCD_RETURN_IF_ERROR(ReplacePrivateFile(*folder_ / table, entry));
  }
  return merged;
}

absl::StatusOr<Records> RecordStore::List(std::optional<uid_t> user) const {
  KCD_ASSIGN_OR_RETURN(Records listed, user ? Read(std::to_string(*user)) : Records());
  for (v1::TuningRecord& record : listed) record.set_published(false);
  KCD_ASSIGN_OR_RETURN(Records published, ReadPublished());
  for (v1::TuningRecord& record : published) {
    record.set_published(true);
    if (!record.withdrawn()) listed.push_back(std::move(record));
  }
  return listed;
}

absl::Status RecordStore::Keep(uid_t user, Records records) const {
  const std::string table = std::to_string(user);
  KCD_ASSIGN_OR_RETURN(const Records known, Read(table));
  return Update(table, Stamped(std::move(records), known)).status();
}

absl::Status RecordStore::Publish(Records records) const {
  KCD_ASSIGN_OR_RETURN(const Records known, ReadPublished());
  KCD_RETURN_IF_ERROR(Update(kPublished, Stamped(std::move(records), known)).status());
  return At("published on this host, and on others once the remote cache takes it", Exchange());
}

absl::Status RecordStore::Exchange(bool write_back) const {
  if (!remote_) return absl::OkStatus();
  const Blob theirs = remote_->Get(KeyOf(kPublished));
  absl::StatusOr<Records> records = theirs ? ParseTable(*theirs) : Records();
  if (absl::IsFailedPrecondition(records.status())) return records.status();
  if (!records.ok()) records = Records();
  const std::string before = SerialiseTable(*records);
  KCD_ASSIGN_OR_RETURN(const Records here, Read(kPublished));
  KCD_ASSIGN_OR_RETURN(const Records merged,
                       Update(shared_table_, Merge(here, *std::move(records))));
  std::string after = SerialiseTable(merged);
  if (after == before || !write_back) return absl::OkStatus();
  remote_->Put(KeyOf(kPublished), MakeBlob(std::move(after)));
  const std::string problem = remote_->Stats().problem;
  return problem.empty() ? absl::OkStatus() : absl::FailedPreconditionError(problem);
}

}  // namespace kcd::tuning
