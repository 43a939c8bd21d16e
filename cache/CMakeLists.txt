pkg_check_modules(ZSTD REQUIRED IMPORTED_TARGET libzstd)
pkg_check_modules(HIREDIS REQUIRED IMPORTED_TARGET hiredis)
pkg_check_modules(URIPARSER REQUIRED IMPORTED_TARGET liburiparser)
find_package(Boost 1.81 REQUIRED CONFIG)
find_package(OpenSSL REQUIRED COMPONENTS SSL)

add_library(kcd_cache STATIC
  disk_layout.cc
  disk_quota.cc
  disk_store.cc
  disk_threads.cc
  entry.cc
  memory_store.cc
  redis_address.cc
  redis_link.cc
  remote_entry.cc
  remote_settings.cc
  remote_store.cc
)
target_link_libraries(kcd_cache
  PUBLIC kcd_base
  PRIVATE Boost::headers OpenSSL::SSL PkgConfig::HIREDIS PkgConfig::URIPARSER PkgConfig::ZSTD)
