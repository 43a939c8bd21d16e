# kcdctl's commands for tuning.
add_library(kcd_cli_tuning STATIC
  commands.cc
  tune.cc
)
target_link_libraries(kcd_cli_tuning
  PUBLIC kcd_cli_support
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
