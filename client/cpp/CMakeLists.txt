add_library(kcd_client STATIC
  binder.cc
  channel.cc
  child.cc
  compilers.cc
  connection.cc
  context.cc
  driver.cc
  host_program.cc
  host_threads.cc
  kernel.cc
  launcher.cc
  layout.cc
  operands.cc
  own_daemon.cc
  plan_check.cc
  relay.cc
)
target_link_libraries(kcd_client PUBLIC kcd_proto PRIVATE kcd_grpc ${CMAKE_DL_LIBS})

add_library(kcd_c_api OBJECT c_api.cc)
target_include_directories(kcd_c_api PUBLIC include)
target_link_libraries(kcd_c_api PUBLIC kcd_client)

add_subdirectory(bundle)
add_subdirectory(repro)
add_subdirectory(tuning)

add_library(libkcd SHARED)
add_library(kcd::kcd ALIAS libkcd)
target_include_directories(libkcd PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(libkcd PRIVATE kcd_c_api)
# gRPC's threads and protobuf's registry point into the library, so it is never unloaded.
target_link_options(libkcd PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libkcd.map LINKER:-z,nodelete)
set_target_properties(libkcd PROPERTIES
  OUTPUT_NAME kcd EXPORT_NAME kcd SOVERSION 1 LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/libkcd.map)

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kcd)
write_basic_package_version_file(kcdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS libkcd EXPORT kcd)
install(EXPORT kcd NAMESPACE kcd:: FILE kcdConfig.cmake DESTINATION ${package_dir})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kcdConfigVersion.cmake DESTINATION ${package_dir})
install(DIRECTORY include/kcd ${PROJECT_SOURCE_DIR}/proto/kcd TYPE INCLUDE)
