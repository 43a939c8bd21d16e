#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <vector>

#include "base/file.h"
#include "base/locations.h"
#include "base/sha256.h"
#include "base/text.h"
#include "tests/support/scratch.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

namespace fs = std::filesystem;
using std::string_view_literals::operator""sv;

TEST_CASE("SHA-256 gives the published digest and keeps fields apart") {
  CHECK(Hex(Sha256Of("abc")) == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  CHECK(Sha256().AddField("ab").AddField("c").Finish() !=
        Sha256().AddField("a").AddField("bc").Finish());
}

TEST_CASE("Text reads the same in every encoding and with every line end") {
  const auto saved = GENERATE("a\xf0\x9f\x98\x80\n"sv,
                              "\xef\xbb\xbf"
                              "a\xf0\x9f\x98\x80\r\n"sv,
                              "a\xf0\x9f\x98\x80\r"sv,
                              "\xff\xfe"
                              "a\0\x3d\xd8\0\xde\r\0\n\0"sv,
                              "a\0\x3d\xd8\0\xde\n\0"sv, "\xfe\xff\0a\xd8\x3d\xde\0\0\n"sv,
                              "\xff\xfe\0\0a\0\0\0\0\xf6\x01\0\n\0\0\0"sv);
  CHECK(Must(DecodeText(saved)) == "a\xf0\x9f\x98\x80\n");
}

TEST_CASE("Bytes that are not text are refused with their line") {
  CHECK_THAT(Failure(DecodeText("ok\ncaf\xe9\n")), Has("line 2 has the byte 0xe9"));
  CHECK_THAT(Failure(DecodeText("\xff\xfe"
                                "a\0\x3d\xd8"sv)),
             Has("damaged UTF-16"));
}

TEST_CASE("Quoted text cannot drive a terminal or start a line") {
  CHECK(Quoted("a\x1b[2J\n\xff\xc3\xa9") == "`a\\x1b[2J\\n\\xff\xc3\xa9`");
  CHECK(Quoted(std::string(1000, 'x')).size() < 100);
}

TEST_CASE("Long text is cut between characters") {
  std::string text = "a";
  for (int i = 0; i < 100; ++i) text += "\u05d0";
  CHECK(Quoted(text) == "`" + text.substr(0, 81) + "...`");
}

TEST_CASE("Only a near name is suggested") {
  const std::vector<std::string> names = {"score", "slopes", "kv_idx"};
  CHECK(DidYouMean("socre", names) == "; did you mean `score`?");
  CHECK(DidYouMean("KV_IDX", names) == "; did you mean `kv_idx`?");
  CHECK(DidYouMean("window", names).empty());
}

TEST_CASE("A file is replaced whole, through a link, and read up to a limit") {
  const ScratchFolder folder;
  Must(WriteFileAtomically(folder / "file", "old"));
  fs::create_symlink("file", folder / "link");
  Must(WriteFileAtomically(folder / "link", "newer"));
  CHECK(Must(ReadFile(folder / "file", 5)) == "newer");
  CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 2);
  CHECK_THAT(Failure(ReadFile(folder / "file", 4), absl::StatusCode::kOutOfRange), Has("4 bytes"));
  CHECK_THAT(Failure(ReadFile(folder / "none", 4), absl::StatusCode::kNotFound), Has("none"));
}

TEST_CASE("NVRTC is found in a folder of wheels, newest first") {
  const ScratchFolder folder;
  const fs::path wheels = folder / "odd [name]";
  for (const char* file : {"nvidia/cu13/lib/libnvrtc.so.13", "nvidia/cu9/lib/libnvrtc.so.9"}) {
    fs::create_directories((wheels / file).parent_path());
    Must(WriteFileAtomically(wheels / file, ""));
  }
  CHECK(Must(FindNvrtc(wheels)).filename() == "libnvrtc.so.13");
  CHECK_THAT(Failure(FindNvrtc(folder / "none"), absl::StatusCode::kNotFound), Has("--nvrtc"));
}

TEST_CASE("A user's socket changes with the build, and avoids folders that are deep or open") {
  const ScratchFolder folder;
  Must(WriteFileAtomically(folder / "kcd", "1"));
  Must(WriteFileAtomically(folder / "nvrtc", "1"));
  const auto socket = [&] { return Must(UserSocketPath(folder / "kcd", folder / "nvrtc")); };
  const ScopedVariable fallback("TMPDIR", folder.path());

  const fs::path runtime = folder / "run";
  fs::create_directory(runtime);
  const ScopedVariable variable("XDG_RUNTIME_DIR", runtime);
  const fs::path first = socket();
  CHECK(first.parent_path().parent_path() == runtime);
  CHECK(socket() == first);
  Must(WriteFileAtomically(folder / "nvrtc", "22"));
  CHECK(socket() != first);

  chmod(first.parent_path().c_str(), 0777);
  CHECK(socket().parent_path().parent_path() == folder.path());

  fs::create_directory(folder / std::string(100, 'd'));
  const ScopedVariable deep("XDG_RUNTIME_DIR", folder / std::string(100, 'd'));
  CHECK(socket().parent_path().parent_path() == folder.path());
}

}  // namespace
}  // namespace kcd::test
