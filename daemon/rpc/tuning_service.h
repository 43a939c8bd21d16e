// The service of tuning.proto.

#pragma once

#include <memory>

#include "daemon/request/builder.h"
#include "daemon/rpc/common.h"
#include "daemon/store/record_store.h"

namespace grpc {
class Service;
}

namespace kcd::tuning {

inline constexpr const char* kServiceName = "kcd.v1.TuningService";

// It must outlive the server that it is registered with.
std::shared_ptr<grpc::Service> MakeService(Builder& builder, Traffic& traffic,
                                           const RecordStore& store);

}  // namespace kcd::tuning
