// What a tuning record is stored under.

#pragma once

#include <string>

#include "client/cpp/runtime/context.h"
#include "client/cpp/runtime/operands.h"
#include "kcd/v1/artifact.pb.h"

namespace kcd::client {

// Why the request's kernel neither follows records nor may be tuned, or null if it does and may.
const char* WhyNotTuned(const v1::CompileKernelRequest& request);

// TuningRecord.key, for any variant of a kernel that runs as `target` on these operands.
//
// Operands are of one class if each input has the same sizes once they are rounded up to powers of
// two, the same order of strides and the same alignment. Attention's head dims count exactly. Keys
// are stored, so this never changes.
std::string TuningKey(const v1::Artifact& artifact, const std::string& target,
                      const Operands& operands);

// TuningRecord.device.
const std::string& ModelOf(const Device& device);

// TuningRecord.description.
std::string DescribeForRecord(const v1::Artifact& artifact, const Operands& operands);

}  // namespace kcd::client
