find_program(KCD_GRPC_PLUGIN grpc_cpp_plugin REQUIRED)

# Runs protoc on ROOT/NAME.proto for each NAME, and appends what it writes to the list `sources`.
# KIND is `cpp` for messages, or `grpc` for services.
function(kcd_run_protoc sources kind root)
  file(GLOB public_protos ${PROJECT_SOURCE_DIR}/proto/kcd/v1/*.proto)
  set(suffix pb)
  if(kind STREQUAL "grpc")
    set(suffix grpc.pb)
  endif()
  foreach(name ${ARGN})
    set(stem ${KCD_GENERATED_DIR}/${name}.${suffix})
    add_custom_command(
      OUTPUT ${stem}.cc ${stem}.h
      COMMAND protobuf::protoc -I ${root} -I ${PROJECT_SOURCE_DIR}/proto
              --plugin=protoc-gen-grpc=${KCD_GRPC_PLUGIN} --${kind}_out=${KCD_GENERATED_DIR}
              ${root}/${name}.proto
      DEPENDS ${root}/${name}.proto ${public_protos}
      VERBATIM)
    set_source_files_properties(${stem}.cc PROPERTIES COMPILE_OPTIONS -w)
    list(APPEND ${sources} ${stem}.cc ${stem}.h)
  endforeach()
  set(${sources} ${${sources}} PARENT_SCOPE)
endfunction()

file(GLOB schema CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} kcd/v1/*.proto)
list(TRANSFORM schema REPLACE "\\.proto$" "")
kcd_run_protoc(messages cpp ${CMAKE_CURRENT_SOURCE_DIR} ${schema})
add_library(kcd_proto STATIC
  ${messages}
  support/artifact_file.cc
  support/bundle_file.cc
  support/bundle_match.cc
  support/dtype.cc
  support/envelope.cc
  support/json_check.cc
  support/kind.cc
  support/request_digest.cc
  support/request_file.cc
  support/source_file.cc
  support/source_macros.cc
  support/source_scan.cc
  support/source_tree.cc
  support/target.cc
  support/values.cc
)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(ZSTD REQUIRED IMPORTED_TARGET libzstd)
target_link_libraries(kcd_proto
  PUBLIC kcd_base protobuf::libprotobuf
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::ZSTD)

foreach(name ${schema})
  file(STRINGS ${name}.proto declared REGEX "^service ")
  if(declared)
    kcd_run_protoc(services grpc ${CMAKE_CURRENT_SOURCE_DIR} ${name})
  endif()
endforeach()
add_library(kcd_grpc STATIC ${services})
target_link_libraries(kcd_grpc PUBLIC kcd_proto PkgConfig::GRPC)
