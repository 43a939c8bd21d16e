// The entries in tests/stored that today's daemon cannot be made to serve, since their keys follow
// from an earlier version's source and from files on another machine.

#include "base/file.h"
#include "cache/entry.h"
#include "cache/remote_entry.h"
#include "proto/support/artifact_file.h"
#include "proto/support/bundle_file.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

constexpr std::string_view kCompiledModule =
    "bbf3d6777cd54fe40fe1b3c65031a72f5c59c974a26e1fd5d58e58cb01bc101e";
constexpr std::string_view kImportedModule =
    "6fb1b77a015b94cfc0d2ae75a5d08724accad7cac00cf246beb9419d0c7bdfd2";
constexpr std::string_view kImportedBundle =
    "5ed7e297e67b090e1f53c57265cebd0867f872863a2e7cf7ce4a269a9550fc18";
constexpr std::string_view kFingerprint =
    "bbc264caa188a432a2c655591700853eba721f980a326da74d126c0b377cbe98";

std::string Sample(const std::string& name) {
  return Must(ReadFile(KCD_SOURCE_DIR "/tests/stored/" + name, size_t{1} << 20));
}

Digest KeyOf(std::string_view hex) {
  Digest key{};
  for (size_t i = 0; i < key.size(); ++i) {
    key[i] =
        static_cast<Digest::value_type>(std::stoi(std::string(hex.substr(2 * i, 2)), nullptr, 16));
  }
  return key;
}

std::string Cached(std::string_view part, std::string_view key) {
  const std::string name = fmt::format("cache-1/{}/{}/{}", part, key.substr(0, 2), key.substr(2));
  return Must(DecodeEntry(KeyOf(key), Sample(name)));
}

v1::Module CachedModule(std::string_view key) {
  v1::Module module;
  REQUIRE(module.ParseFromString(Cached("modules-v1", key)));
  return module;
}

v1::Artifact OnlyArtifact(std::string_view bytes) {
  const v1::Bundle bundle = Must(DecodeBundle(bytes));
  REQUIRE(bundle.entries_size() == 1);
  return Must(Unpack(bundle, bundle.entries(0)));
}

TEST_CASE("A stored cache holds the artifact that was imported, its module and its compiler") {
  const v1::Artifact imported = OnlyArtifact(Sample("imported-1.kcdb"));
  CHECK(imported.provenance().request().pointwise().code() == "out = x * 5");
  CHECK(EncodeArtifact(OnlyArtifact(Cached("modules-v1", kImportedBundle))) ==
        EncodeArtifact(imported));
  CHECK(CachedModule(kImportedModule).image() == imported.modules(0).image());
  CHECK(Cached("state-v1", kFingerprint) == imported.provenance().compiler().fingerprint());
}

TEST_CASE("A stored module is the same on disk and in a signed remote entry") {
  const v1::Module module = CachedModule(kCompiledModule);
  CHECK(module.image().starts_with("\177ELF"));
  REQUIRE(module.kernels_size() == 1);
  CHECK(module.kernels(0).symbol() == "kcd_pointwise");

  const std::vector<std::string> secrets = {std::string(32, 's')};
  CHECK(Must(DecodeRemoteEntry(KeyOf(kCompiledModule), Sample("remote-module-1.entry"), secrets)) ==
        Cached("modules-v1", kCompiledModule));
}

}  // namespace
}  // namespace kcd::test
