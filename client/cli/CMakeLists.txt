find_package(nlohmann_json REQUIRED)

add_library(kcd_cli_support STATIC device_memory.cc output.cc)
target_link_libraries(kcd_cli_support PUBLIC kcd_client PRIVATE nlohmann_json::nlohmann_json)

add_executable(kcdctl
  assignments.cc
  bench.cc
  block_survey.cc
  cache.cc
  compile.cc
  daemon_commands.cc
  declare.cc
  doctor.cc
  elements.cc
  inspect.cc
  main.cc
  mask.cc
  npy.cc
  run.cc
  top.cc
  trace.cc
  trial.cc
)
target_link_libraries(kcdctl PRIVATE kcd_cli_support kcd_expr CLI11::CLI11 nlohmann_json::nlohmann_json)
add_subdirectory(bundle)
add_subdirectory(repro)
add_subdirectory(tuning)
install(TARGETS kcdctl)
