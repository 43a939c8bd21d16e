#include "kernels/plan/device_headers.h"

#include <algorithm>
#include <string>

namespace kcd {
namespace {

void AddIncludedBy(std::string_view text, v1::ModuleInputs& inputs) {
  constexpr std::string_view kDirective = "#include \"";
  for (size_t at = text.find(kDirective); at != std::string_view::npos;
       at = text.find(kDirective, at)) {
    at += kDirective.size();
    const std::string_view name = text.substr(at, text.find('"', at) - at);
    const auto header = std::ranges::find(DeviceHeaders(), name, &DeviceHeader::name);
    const auto has_name = [&](const v1::SourceFile& file) { return file.name() == name; };
    if (header == DeviceHeaders().end() ||
        std::any_of(inputs.headers().begin(), inputs.headers().end(), has_name)) {
      continue;
    }
    v1::SourceFile& file = *inputs.add_headers();
    file.set_name(std::string(name));
    file.set_text(std::string(header->text));
  }
}

}  // namespace

void AddDeviceHeaders(v1::ModuleInputs& inputs) {
  AddIncludedBy(inputs.source().text(), inputs);
  for (const v1::SourceFile& part : inputs.assembly().parts()) AddIncludedBy(part.text(), inputs);
  // The list grows as it is walked.
  for (int i = 0; i < inputs.headers_size(); ++i) AddIncludedBy(inputs.headers(i).text(), inputs);
}

}  // namespace kcd
