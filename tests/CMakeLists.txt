find_package(Catch2 REQUIRED)
find_package(rapidcheck REQUIRED)
include(Catch)

add_library(kcd_test_support STATIC support/nvrtc.cc support/scratch.cc)
target_link_libraries(kcd_test_support PUBLIC kcd_proto ${CMAKE_DL_LIBS})
target_compile_definitions(kcd_test_support PUBLIC
  KCD_SOURCE_DIR="${PROJECT_SOURCE_DIR}" KCD_BINARY_DIR="${PROJECT_BINARY_DIR}")
if(Catch2_VERSION VERSION_LESS 3)
  target_sources(kcd_test_support PRIVATE support/catch2_main.cc)
  target_link_libraries(kcd_test_support PUBLIC Catch2::Catch2)
else()
  target_link_libraries(kcd_test_support PUBLIC Catch2::Catch2WithMain)
endif()

# Test code builds in half the time unoptimised. What it tests keeps the build type's flags.
add_compile_options(-O0)
target_compile_options(kcd_test_support PRIVATE -O0)

# kcd_add_test(NAME SOURCES file... LIBRARIES target...) builds build/tests/NAME.
function(kcd_add_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE kcd_test_support ${ARG_LIBRARIES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  catch_discover_tests(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT "RC_PARAMS=seed=1")
endfunction()

foreach(part base proto kernels cache daemon client bundle tuning fuzz)
  add_subdirectory(${part})
endforeach()
