target_sources(kcdctl PRIVATE
  attention_reference.cc
  attention_scores.cc
  bounds.cc
  code_passes.cc
  commands.cc
  fused_reference.cc
  launch.cc
  minify.cc
  operand_passes.cc
  reference.cc
  replay.cc
  runner.cc
  sameness.cc
  shrinker.cc
  text_passes.cc
)
