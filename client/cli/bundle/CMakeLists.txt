# kcdctl bundle.
add_library(kcd_cli_bundle STATIC
  commands.cc
  export.cc
  import.cc
  inspect.cc
)
target_link_libraries(kcd_cli_bundle PUBLIC kcd_cli_support PRIVATE CLI11::CLI11)
