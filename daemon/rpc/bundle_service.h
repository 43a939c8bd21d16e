// The service of bundle.proto.

#pragma once

#include <memory>

#include "daemon/store/catalog.h"

namespace grpc {
class Service;
}

namespace kcd {

inline constexpr const char* kBundleServiceName = "kcd.v1.BundleService";

// It must outlive the server that it is registered with.
std::shared_ptr<grpc::Service> MakeBundleService(Catalog& catalog);

}  // namespace kcd
