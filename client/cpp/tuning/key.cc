#include "client/cpp/tuning/key.h"

#include <algorithm>
#include <bit>
#include <fstream>
#include <map>

#include "absl/strings/ascii.h"
#include "base/sha256.h"
#include "base/text.h"
#include "proto/support/kind.h"
#include "proto/support/request_digest.h"

namespace kcd::client {
namespace {

constexpr size_t kLongestDescription = 200;

std::string ClassOf(const Layout& layout, Word address, bool last_is_exact) {
  std::string text = fmt::format("aligned {}", std::countr_zero(address | 16));
  for (size_t dim = 0; dim < layout.sizes.size(); ++dim) {
    const auto size = static_cast<uint64_t>(layout.sizes[dim]);
    const bool exact = size == 0 || (last_is_exact && dim + 1 == layout.sizes.size());
    text += fmt::format(", {}", exact ? size : std::bit_ceil(size));
    if (size <= 1) continue;
    const int64_t stride = layout.strides[dim];
    int inner = 0;
    for (size_t other = 0; other < layout.sizes.size(); ++other) {
      inner += layout.sizes[other] > 1 && layout.strides[other] < stride ? 1 : 0;
    }
    text += fmt::format(" by {} after {}", std::min<int64_t>(stride, 2), inner);
  }
  return text;
}

std::string CpuModel() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line) && !line.empty();) {
    if (!line.starts_with("model name") && !line.starts_with("CPU part")) continue;
    const std::string name(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
    if (!name.empty()) return Printable(name);
  }
  return "CPU";
}

}  // namespace

const char* WhyNotTuned(const v1::CompileKernelRequest& request) {
  if (request.has_configuration()) return "it has a `configuration`";
  if (request.has_source()) return "CUDA source has no knobs";
  if (HasOption(request, "deterministic")) return "it is `deterministic`";
  if (HasOption(request, "batch_invariant")) return "it is `batch_invariant`";
  return nullptr;
}

std::string TuningKey(const v1::Artifact& artifact, const std::string& target,
                      const Operands& operands) {
  const v1::CompileKernelRequest& request = artifact.provenance().request();
  // By name, since a plan's order may change between releases.
  std::map<std::string, std::string> classes;
  for (int i = 0; i < artifact.plan().tensors_size(); ++i) {
    const v1::TensorOperand& tensor = artifact.plan().tensors(i);
    if (IsAllocatable(tensor)) continue;
    const std::string& name = tensor.name();
    classes[name] = ClassOf(*operands.layouts[i], operands.words[i],
                            std::ranges::count(TraitsOf(request).exact_last_size, name) > 0);
  }
  Sha256 hash;
  hash.AddField("kcd tuning key 1").AddField(Bytes(RequestDigest(request))).AddField(target);
  for (const auto& [name, text] : classes) hash.AddField(name).AddField(text);
  return Hex(hash.Finish());
}

const std::string& ModelOf(const Device& device) {
  if (device.driver) return device.name;
  static const auto* const cpu = new std::string(CpuModel());
  return *cpu;
}

std::string DescribeForRecord(const v1::Artifact& artifact, const Operands& operands) {
  const v1::CompileKernelRequest& request = artifact.provenance().request();
  std::string text = KindName(request);
  if (HasOption(request, "backward")) text += " backward";
  const char* separator = ": ";
  for (int i = 0; i < artifact.plan().tensors_size(); ++i) {
    const v1::TensorOperand& tensor = artifact.plan().tensors(i);
    if (IsAllocatable(tensor)) continue;
    const std::string more =
        fmt::format("{}{} {}{}", std::exchange(separator, ", "), Printable(tensor.name()),
                    tensor.dtype(), FormatSizes(operands.layouts[i]->sizes));
    if (text.size() + more.size() > kLongestDescription) return text + " ...";
    text += more;
  }
  return text;
}

}  // namespace kcd::client
