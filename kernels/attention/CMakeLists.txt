target_sources(kcd_kernels PRIVATE
  attention.cc
  backward/backward.cc
  backward/captured_gradients.cc
  common/kernel.cc
  common/problem.cc
  forward/forward.cc
  mainloop/context.cc
  mainloop/key_walk.cc
  masking/builder.cc
  masking/masking.cc
  masking/tile_maps.cc
  mods/mask_bounds.cc
  mods/mods.cc
  mods/staged.cc
)
