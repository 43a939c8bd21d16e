find_package(nlohmann_json REQUIRED)

foreach(folder support bundle repro tuning)
  add_subdirectory(${folder})
endforeach()

add_executable(kcdctl
  bench.cc
  block_survey.cc
  cache.cc
  compile.cc
  daemon_commands.cc
  doctor.cc
  inspect.cc
  main.cc
  mask.cc
  run.cc
  top.cc
  trace.cc
)
target_link_libraries(kcdctl PRIVATE
  kcd_cli_bundle kcd_cli_repro kcd_cli_tuning kcd_cli_support kcd_tools
  CLI11::CLI11 nlohmann_json::nlohmann_json)
install(TARGETS kcdctl)
