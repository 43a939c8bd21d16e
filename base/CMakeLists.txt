find_package(Boost 1.81 REQUIRED CONFIG)

add_library(kcd_base STATIC
  certificates.cc
  file.cc
  locations.cc
  private_folder.cc
  process_limits.cc
  sha256.cc
  text.cc
  units.cc
  unix_socket.cc
)
target_link_libraries(kcd_base
  PUBLIC absl::status absl::statusor absl::strings fmt::fmt Threads::Threads
  PRIVATE absl::time Boost::headers OpenSSL::Crypto ${CMAKE_DL_LIBS})

configure_file(version.h.in ${KCD_GENERATED_DIR}/base/version.h)
