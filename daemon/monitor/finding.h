#pragma once

#include <string_view>

#include "base/text.h"
#include "kcd/v1/service.pb.h"

namespace kcd {

// Adds what `kcdctl doctor` shows as a note, or with `failing` as a failure.
inline void AddFinding(v1::GetStatusResponse& status, std::string_view part, std::string_view text,
                       bool failing = false) {
  v1::Finding& finding = *status.add_findings();
  finding.set_part(std::string(part));
  finding.set_text(Printable(text));
  finding.set_failing(failing);
}

}  // namespace kcd
