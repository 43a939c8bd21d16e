# kcdctl replay and minify, and the helper that checks and shrinks repros for libkcd.
add_library(kcd_cli_repro STATIC
  code_passes.cc
  commands.cc
  launch.cc
  minify.cc
  operand_passes.cc
  replay.cc
  runner.cc
  sameness.cc
  shrinker.cc
  text_passes.cc
)
target_link_libraries(kcd_cli_repro PUBLIC kcd_cli_support kcd_tools PRIVATE CLI11::CLI11)
