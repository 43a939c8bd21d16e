// The service of tuning.proto.

#pragma once

#include <filesystem>
#include <memory>

#include "daemon/builder.h"
#include "daemon/rpc.h"

namespace grpc {
class Service;
}

namespace kcd::tuning {

inline constexpr const char* kServiceName = "kcd.v1.TuningService";

// It must outlive the server that it is registered with. `folder` and `remote` are RecordStore's.
std::shared_ptr<grpc::Service> MakeService(Builder& builder, Traffic& traffic,
                                           std::filesystem::path folder, Store* remote);

}  // namespace kcd::tuning
