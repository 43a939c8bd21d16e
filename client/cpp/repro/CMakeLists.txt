# Writes repros of compiles and launches.
add_library(kcd_client_repro STATIC
  file.cc
  folder.cc
  helper.cc
  layer.cc
  recorder.cc
  variables.cc
)
target_link_libraries(kcd_client_repro PUBLIC kcd_client_connection kcd_client_runtime)
