add_library(kcd_expr STATIC
  compiler.cc
  derivative.cc
  eager_builder.cc
  emitter.cc
  functions.cc
  graph.cc
  interpreter.cc
  lexer.cc
  ops.cc
  pieces.cc
  range.cc
  reductions.cc
  rounding.cc
  simplify.cc
  source.cc
  syntax.cc
)
target_link_libraries(kcd_expr PUBLIC kcd_proto)
# Folded constants must not depend on whether this machine has fused multiply-add.
target_compile_options(kcd_expr PRIVATE -ffp-contract=off)
