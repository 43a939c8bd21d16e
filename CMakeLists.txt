cmake_minimum_required(VERSION 3.22)
project(kcd VERSION 0.3.0 DESCRIPTION "A kernel compile daemon" LANGUAGES C CXX)

option(KCD_BUILD_TESTS "Build the tests" ON)
option(KCD_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(KCD_GENERATED_DIR ${PROJECT_BINARY_DIR}/generated)

include(GNUInstallDirs)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(absl REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(CLI11 REQUIRED)
find_package(Protobuf REQUIRED)
# Debian's gRPC CMake package fails unless every language's plugin is installed.
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${KCD_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 reports these inside std::string and std::optional (GCC bugs 105329 and 80635).
  add_compile_options(-Wno-restrict -Wno-maybe-uninitialized)
endif()
add_link_options(LINKER:--as-needed LINKER:--build-id)
include_directories(${PROJECT_SOURCE_DIR})
include_directories(SYSTEM ${KCD_GENERATED_DIR})

# A part may use only the parts that it links. docs/architecture.md has the map.
set(parts base proto kernels cache daemon client)
foreach(part ${parts})
  add_subdirectory(${part})
endforeach()
include(scripts/check_includes.cmake)
kcd_check_includes(${parts})
foreach(target kcd_proto kcd_expr kcd_kernels kcd_daemon kcdctl)
  target_precompile_headers(${target} PRIVATE base/precompiled.h)
endforeach()
foreach(target
    kcd_client_common kcd_client_connection kcd_client_runtime kcd_client_tuning kcd_client_bundle
    kcd_client_repro kcd_client kcd_c_api kcd_cli_support kcd_cli_bundle kcd_cli_repro kcd_cli_tuning)
  target_precompile_headers(${target} REUSE_FROM kcd_proto)
endforeach()

if(KCD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
