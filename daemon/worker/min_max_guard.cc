#include "daemon/worker/min_max_guard.h"

#include <elf.h>
#include <fmt/format.h>

#include <algorithm>
#include <regex>

#include "proto/support/target.h"

namespace kcd::worker {
namespace {

// One of sm_90 or sm_100, with the fields that `cuobjdump -sass` shows.
struct Instruction {
  uint64_t low;
  uint64_t high;

  bool MergesMinMax() const {
    constexpr uint64_t kVimnmx = 0x048;
    constexpr uint64_t kVimnmx3 = 0x00f;
    // Both of its predicates go to PT.
    constexpr uint64_t kNoPredicates = 0x3f;
    const uint64_t opcode = low & 0x1ff;
    const bool is_signed = (high >> 8 & 1) != 0;
    const bool is_16_bit = (high >> 9 & 1) != 0;
    const bool has_relu = (high >> 12 & 1) != 0;
    const bool compares = (high >> 17 & kNoPredicates) != kNoPredicates;
    return opcode == kVimnmx3 ? is_signed
                              : opcode == kVimnmx && (compares || (is_16_bit && has_relu));
  }
};

template <class T>
T ReadAt(std::string_view bytes, size_t offset) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value, offset);
  return value;
}

// A permutation that leaves each byte of the register {0} in its place, by the register's bits.
std::string_view Fence(std::string_view bits) {
  if (bits == "32") return "prmt.b32 {0}, {0}, 0, 0x3210;";
  return bits == "16"
             ? "{{ .reg .b32 %fenced; cvt.u32.u16 %fenced, {0}; "
               "prmt.b32 %fenced, %fenced, 0, 0x3210; cvt.u16.u32 {0}, %fenced; }}"
             : "{{ .reg .b32 %fenced, %upper; mov.b64 {{%fenced, %upper}}, {0}; "
               "prmt.b32 %fenced, %fenced, 0, 0x3210; mov.b64 {0}, {{%fenced, %upper}}; }}";
}

}  // namespace

bool HasMergedMinMax(std::string_view cubin, std::string_view target) {
  const int family = ParseTarget(target).value_or(Target()).sm / 10;
  if ((family != 9 && family != 10) || !cubin.starts_with(ELFMAG)) return false;
  const auto file = ReadAt<Elf64_Ehdr>(cubin, 0);
  for (size_t i = 0; i < file.e_shnum; ++i) {
    const auto section = ReadAt<Elf64_Shdr>(cubin, file.e_shoff + i * file.e_shentsize);
    if (section.sh_type != SHT_PROGBITS || (section.sh_flags & SHF_EXECINSTR) == 0) continue;
    for (size_t at = 0; at < section.sh_size; at += sizeof(Instruction)) {
      if (ReadAt<Instruction>(cubin, section.sh_offset + at).MergesMinMax()) return true;
    }
  }
  return false;
}

std::string WithFences(std::string_view ptx, Fenced fenced) {
  static const std::regex kChoice(
      R"((?:^|[\s{:])(min|max|selp)(?:\.relu)?\.[sub](16|32|64)\s+([^,\s]+))");
  std::string guarded;
  while (!ptx.empty()) {
    const std::string_view statement = ptx.substr(0, std::min(ptx.find(';'), ptx.size() - 1) + 1);
    ptx.remove_prefix(statement.size());
    guarded += statement;
    std::cmatch parts;
    if (!std::regex_search(statement.begin(), statement.end(), parts, kChoice)) continue;
    if (parts[1] == "selp" && fenced == Fenced::kMinMax) continue;
    guarded += '\n' + fmt::format(fmt::runtime(Fence(parts.str(2))), parts.str(3));
  }
  return guarded;
}

}  // namespace kcd::worker
