add_library(kcd_base STATIC
  certificates.cc
  file.cc
  locations.cc
  sha256.cc
  text.cc
  units.cc
)
target_link_libraries(kcd_base
  PUBLIC absl::status absl::statusor absl::strings fmt::fmt Threads::Threads
  PRIVATE absl::time OpenSSL::Crypto ${CMAKE_DL_LIBS})

configure_file(version.h.in ${KCD_GENERATED_DIR}/base/version.h)
