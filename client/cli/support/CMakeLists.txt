# What kcdctl's commands share: flags, output, arrays in files, and a kernel that is ready to run.
add_library(kcd_cli_support STATIC
  assignments.cc
  declare.cc
  device_memory.cc
  elements.cc
  npy.cc
  output.cc
  trial.cc
)
target_link_libraries(kcd_cli_support
  PUBLIC kcd_client
  PRIVATE kcd_expr CLI11::CLI11 nlohmann_json::nlohmann_json)
