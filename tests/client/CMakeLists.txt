add_library(stand_in_cuda SHARED stand_in_cuda.cc)
target_link_libraries(stand_in_cuda PRIVATE absl::status fmt::fmt)
set_target_properties(stand_in_cuda PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/stand_in_cuda)

# Linked in, the stand-in is what the launcher finds under the driver's name.
kcd_add_test(client_test
  SOURCES binder_test.cc fork_gate_test.cc launcher_test.cc
  LIBRARIES kcd_c_api stand_in_cuda)

find_path(KCD_CUDA_INCLUDE_DIR cuda.h HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES include)
if(KCD_CUDA_INCLUDE_DIR)
  file(STRINGS ${KCD_CUDA_INCLUDE_DIR}/cuda.h knows_tensor_maps REGEX "cuTensorMapEncodeTiled")
endif()
if(knows_tensor_maps)
  target_sources(client_test PRIVATE driver_abi.cc)
  set_source_files_properties(driver_abi.cc PROPERTIES
    COMPILE_OPTIONS "-isystem;${KCD_CUDA_INCLUDE_DIR}")
endif()
