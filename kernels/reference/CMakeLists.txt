add_library(kcd_reference STATIC
  attention_reference.cc
  attention_scores.cc
  attention_sequences.cc
  bounds.cc
  folds.cc
  fused_reference.cc
  program_reference.cc
  reference.cc
)
target_link_libraries(kcd_reference PUBLIC kcd_expr PRIVATE kcd_kernels)
