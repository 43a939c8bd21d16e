# Each folder is one target, and uses only folders that come before it here.
foreach(folder common connection runtime tuning bundle repro)
  add_subdirectory(${folder})
endforeach()

add_library(kcd_client STATIC client.cc)
target_link_libraries(kcd_client PUBLIC kcd_client_repro kcd_client_bundle kcd_client_tuning)

add_subdirectory(api)

add_library(libkcd SHARED)
add_library(kcd::kcd ALIAS libkcd)
target_include_directories(libkcd PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# The loader merges a shared gRPC's statics with those of any other version in the process, so
# libkcd holds its own. The archives must follow their users, and come before the shared libraries.
target_link_libraries(libkcd PRIVATE
  kcd_c_api kcd_client kcd_client_repro kcd_client_bundle kcd_client_tuning kcd_client_connection
  kcd_grpc)
foreach(name grpc++ grpc gpr)
  find_library(KCD_STATIC_${name} lib${name}.a HINTS ${GRPC_LIBRARY_DIRS} REQUIRED)
  target_link_libraries(libkcd PRIVATE ${KCD_STATIC_${name}})
endforeach()
find_package(OpenSSL REQUIRED COMPONENTS SSL)
target_link_libraries(libkcd PRIVATE OpenSSL::SSL)
# gRPC's threads and protobuf's registry point into the library, so it is never unloaded.
target_link_options(libkcd PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libkcd.map LINKER:-z,nodelete)
set_target_properties(libkcd PROPERTIES
  OUTPUT_NAME kcd EXPORT_NAME kcd SOVERSION 1 LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/libkcd.map)

# libkcd loads a protobuf of its own. The script says why.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
set(privatise ${PROJECT_SOURCE_DIR}/scripts/private_protobuf.py)
set(private_protobuf ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/kcd/libkcd-proto.so.1)
add_custom_command(TARGET libkcd POST_BUILD
  COMMAND Python3::Interpreter -B ${privatise}
          $<TARGET_FILE:protobuf::libprotobuf> ${private_protobuf} $<TARGET_FILE:libkcd>
  BYPRODUCTS ${private_protobuf}
  VERBATIM)
set_property(TARGET libkcd APPEND PROPERTY LINK_DEPENDS ${privatise})
# A RUNPATH would hide the program's RPATH, by which a Conda Python finds its newer C++ library. An
# RPATH comes before LD_LIBRARY_PATH, so its folder holds nothing else.
set_property(TARGET libkcd APPEND PROPERTY INSTALL_RPATH $ORIGIN/kcd)
target_link_options(libkcd PRIVATE LINKER:--disable-new-dtags)
# CMake pads a build's own RPATH with an empty entry, which means the working folder, and pip packs
# the library as it was built.
set_target_properties(libkcd PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kcd)
write_basic_package_version_file(kcdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS libkcd EXPORT kcd)
install(FILES ${private_protobuf} DESTINATION ${CMAKE_INSTALL_LIBDIR}/kcd)
install(EXPORT kcd NAMESPACE kcd:: FILE kcdConfig.cmake DESTINATION ${package_dir})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kcdConfigVersion.cmake DESTINATION ${package_dir})
install(DIRECTORY include/kcd ${PROJECT_SOURCE_DIR}/proto/kcd TYPE INCLUDE)
