#include "daemon/toolchain/fingerprint.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>
#include <thread>

#include "base/file.h"
#include "daemon/runtime/machine.h"
#include "daemon/worker/protocol.h"

namespace kcd {
namespace {

// The first call after an installation waits for 200 MB to be hashed, so threads share the pieces.
constexpr off_t kPieceBytes = 2 << 20;
constexpr size_t kMostThreads = 16;

absl::StatusOr<Digest> HashPiece(int fd, off_t at, const std::string& path) {
  Sha256 hash;
  std::string chunk(size_t{1} << 17, '\0');
  for (const off_t end = at + kPieceBytes; at < end;) {
    const ssize_t count = pread(fd, chunk.data(), std::min(std::ssize(chunk), end - at), at);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return ErrnoStatus(errno, path);
    if (count < 0) continue;
    hash.Add({chunk.data(), static_cast<size_t>(count)});
    at += count;
  }
  return hash.Finish();
}

absl::StatusOr<Digest> HashFile(const std::string& path) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  const off_t size = fd ? lseek(fd.get(), 0, SEEK_END) : -1;
  if (size < 0) return ErrnoStatus(errno, path);
  std::vector<absl::StatusOr<Digest>> pieces(size / kPieceBytes + 1);
  std::atomic<off_t> next = 0;
  const auto work = [&] {
    for (off_t i = next++; i < std::ssize(pieces); i = next++) {
      pieces[i] = HashPiece(fd.get(), i * kPieceBytes, path);
    }
  };
  std::vector<std::jthread> helpers;
  try {
    const size_t threads = std::min({pieces.size(), UsableCpus(), kMostThreads});
    while (helpers.size() + 1 < threads) helpers.emplace_back(work);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads do it too.
  }
  work();
  helpers.clear();

  Sha256 whole;
  for (const absl::StatusOr<Digest>& piece : pieces) {
    KCD_RETURN_IF_ERROR(piece.status());
    whole.Add(Bytes(*piece));
  }
  return whole.Finish();
}

}  // namespace

absl::StatusOr<std::string> Fingerprint(const std::vector<worker::LoadedFile>& files) {
  Sha256 fingerprint;
  fingerprint.AddField(std::to_string(worker::kRecipe));
  for (const worker::LoadedFile& file : files) {
    KCD_ASSIGN_OR_RETURN(const Digest contents, HashFile(file.path()));
    if (worker::FileStamp(file.path()) != file.stamp()) {
      return FailedPrecondition("{} changed while it was read; start kcd again", file.path());
    }
    fingerprint.AddField(Bytes(contents));
  }
  return Hex(fingerprint.Finish());
}

absl::StatusOr<std::string> RememberedFingerprint(const std::vector<worker::LoadedFile>& files,
                                                  Store& memo) {
  Sha256 stamps;
  stamps.AddField("fingerprint").AddField(std::to_string(worker::kRecipe));
  for (const worker::LoadedFile& file : files) {
    stamps.AddField(file.path()).AddField(file.stamp());
  }
  const Digest memo_key = stamps.Finish();
  Blob fingerprint = memo.Get(memo_key);
  if (!fingerprint) {
    KCD_ASSIGN_OR_RETURN(std::string computed, Fingerprint(files));
    fingerprint = MakeBlob(std::move(computed));
    memo.Put(memo_key, fingerprint);
  }
  return *fingerprint;
}

}  // namespace kcd
