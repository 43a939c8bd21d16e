# The native part of the Python package. pyproject.toml builds this; the top-level project does not.
# With $KCD_BUILD_DIR set, the programs and the library are taken from that finished build.
cmake_minimum_required(VERSION 3.22)
project(kcd_wheel LANGUAGES C CXX)

set(built "$ENV{KCD_BUILD_DIR}")
if(NOT built)
  find_package(PkgConfig)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(NEEDED grpc++ hiredis protobuf libseccomp libsystemd liburiparser)
  endif()
  if(NOT NEEDED_FOUND)
    message(FATAL_ERROR "kcd is built from source here, and libraries that it needs are missing. "
      "Run scripts/quickstart in a clone, which installs them, or install a wheel of kcd.")
  endif()
  set(KCD_BUILD_TESTS OFF CACHE BOOL "")
  add_subdirectory(../.. kcd EXCLUDE_FROM_ALL)
  add_custom_target(contents ALL)
  add_dependencies(contents kcd-daemon kcdctl libkcd)
  set(built ${CMAKE_CURRENT_BINARY_DIR}/kcd)
  # pyproject.toml has put an NVRTC in the build's environment.
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python3_EXECUTABLE} -c "import nvidia; print(nvidia.__path__[0])"
                  OUTPUT_VARIABLE nvidia OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(nvidia)
    add_custom_command(TARGET contents POST_BUILD
      COMMAND ${CMAKE_COMMAND} -E env KCD_NVRTC=${nvidia}/.. ${Python3_EXECUTABLE}
              ${CMAKE_CURRENT_SOURCE_DIR}/../../scripts/ready.py ${built})
  endif()
endif()

install(PROGRAMS ${built}/bin/kcd ${built}/bin/kcd-worker ${built}/bin/kcdctl DESTINATION kcd/bin)
install(PROGRAMS ${built}/lib/libkcd.so.1 DESTINATION kcd/lib)
install(PROGRAMS ${built}/lib/kcd/libkcd-proto.so.1 DESTINATION kcd/lib/kcd)
install(DIRECTORY ${built}/lib/kcd DESTINATION kcd/lib USE_SOURCE_PERMISSIONS
        FILES_MATCHING PATTERN "python*.so")
install(DIRECTORY ${built}/share/kcd DESTINATION kcd/share OPTIONAL)

# For frontends in other languages: the headers, the schema and the CMake package.
install(DIRECTORY ../cpp/include/kcd ../../proto/kcd DESTINATION kcd/include)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(kcdConfigVersion.cmake
  VERSION ${SKBUILD_PROJECT_VERSION} COMPATIBILITY AnyNewerVersion)
install(FILES kcdConfig.cmake ${CMAKE_CURRENT_BINARY_DIR}/kcdConfigVersion.cmake
        DESTINATION kcd/lib/cmake/kcd)
