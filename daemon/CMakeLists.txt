# Boost.Process v2 is header-only up to 1.85, and a library of its own after.
find_package(Boost 1.81 REQUIRED CONFIG)
if(Boost_VERSION VERSION_GREATER_EQUAL 1.86)
  find_package(Boost REQUIRED CONFIG COMPONENTS process)
  set(boost_process Boost::process)
else()
  set(boost_process Boost::headers)
  set_property(SOURCE pool/worker_process.cc APPEND PROPERTY COMPILE_DEFINITIONS BOOST_PROCESS_USE_STD_FS)
endif()
# Linux has pidfd_open only since 5.3, and clusters run older kernels.
set_property(SOURCE pool/worker_process.cc APPEND PROPERTY COMPILE_DEFINITIONS
  BOOST_PROCESS_V2_DISABLE_PIDFD_OPEN)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC reports a false overrun where Boost's launcher assigns a list to a vector.
  set_property(SOURCE pool/worker_process.cc APPEND PROPERTY COMPILE_OPTIONS
    -Wno-array-bounds -Wno-stringop-overflow)
endif()

pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET libsystemd)
# Its CMake package also asks for the libraries of the parts that kcd does not use.
find_library(KCD_PROMETHEUS_CORE prometheus-cpp-core REQUIRED)
find_library(KCD_PROMETHEUS_PULL prometheus-cpp-pull REQUIRED)
find_library(KCD_GRPC_REFLECTION grpc++_reflection HINTS ${GRPC_LIBRARY_DIRS} REQUIRED)

kcd_run_protoc(frames cpp ${PROJECT_SOURCE_DIR} daemon/worker/frames)
add_library(kcd_worker_protocol STATIC ${frames} worker/host_compiler.cc
            worker/min_max_guard.cc worker/protocol.cc worker/ptxas_log.cc)
target_link_libraries(kcd_worker_protocol PUBLIC kcd_proto)

pkg_check_modules(SECCOMP REQUIRED IMPORTED_TARGET libseccomp)
add_library(kcd_sandbox STATIC worker/sandbox.cc)
target_link_libraries(kcd_sandbox PUBLIC kcd_base PRIVATE PkgConfig::SECCOMP)

add_executable(kcd-worker worker/import_table.cc worker/jit_link.cc worker/main.cc
               worker/nvrtc.cc worker/nvrtc_view.cc)
target_link_libraries(kcd-worker PRIVATE kcd_sandbox kcd_worker_protocol ${CMAKE_DL_LIBS})

kcd_run_protoc(stored cpp ${PROJECT_SOURCE_DIR} daemon/store/stored)
add_library(kcd_daemon STATIC
  ${stored}
  daemon.cc
  listen/listener.cc
  listen/socket_claim.cc
  monitor/metrics.cc
  monitor/timeline.cc
  on_demand.cc
  pool/process_usage.cc
  pool/scratch_folder.cc
  pool/worker_pool.cc
  pool/worker_process.cc
  request/builder.cc
  request/parts.cc
  request/planning_threads.cc
  request/prefetcher.cc
  request/request_check.cc
  request/request_planner.cc
  request/response.cc
  rpc/bundle_service.cc
  rpc/peer.cc
  rpc/server.cc
  rpc/tuning_service.cc
  runtime/event_loop.cc
  runtime/log.cc
  runtime/machine.cc
  schedule/dispatcher.cc
  schedule/scheduler.cc
  settings/credentials.cc
  settings/listen_address.cc
  settings/settings.cc
  store/cache_folder.cc
  store/cache_upkeep.cc
  store/catalog.cc
  store/module_cache.cc
  store/popular.cc
  store/record_store.cc
  store/remote_cache.cc
  systemd.cc
  toolchain/fingerprint.cc
  toolchain/host_toolchain.cc
  toolchain/toolchain.cc
  toolchain/toolkit_headers.cc
)
target_link_libraries(kcd_daemon
  PUBLIC kcd_cache kcd_worker_protocol
  PRIVATE kcd_kernels ${KCD_GRPC_REFLECTION} kcd_grpc ${boost_process} CLI11::CLI11
          spdlog::spdlog PkgConfig::SYSTEMD ${KCD_PROMETHEUS_PULL} ${KCD_PROMETHEUS_CORE}
          ${CMAKE_DL_LIBS})

# The target named kcd is the client library.
add_executable(kcd-daemon main.cc)
set_target_properties(kcd-daemon PROPERTIES OUTPUT_NAME kcd)
target_link_libraries(kcd-daemon PRIVATE kcd_daemon)
add_dependencies(kcd-daemon kcd-worker)

install(TARGETS kcd-daemon kcd-worker)
install(DIRECTORY ${PROJECT_BINARY_DIR}/share/kcd TYPE DATA OPTIONAL)
