add_subdirectory(expr)
add_subdirectory(reference)
add_subdirectory(tools)

file(GLOB_RECURSE device_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.cuh)
list(TRANSFORM device_headers PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE device_header_paths)
set(embedded ${KCD_GENERATED_DIR}/kernels/embedded_headers.cc)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DHEADERS=${device_headers}"
          -DOUTPUT=${embedded} -P ${CMAKE_CURRENT_SOURCE_DIR}/plan/embed.cmake
  DEPENDS ${device_header_paths} plan/embed.cmake
  VERBATIM)

add_library(kcd_kernels STATIC
  ${embedded}
  candidates.cc
  fused/body.cc
  fused/folding.cc
  fused/kernel_builder.cc
  fused/outputs.cc
  fused/problem.cc
  fused/request.cc
  fused/rewrites.cc
  fused/schedule.cc
  fused/shape.cc
  fused_planner.cc
  gpu/pointwise.cc
  gpu/reduction.cc
  gpu/reduction_schedule.cc
  gpu/row_walk.cc
  gpu/runs.cc
  gpu/sweep.cc
  gpu/team.cc
  gpu/tiles.cc
  host/accumulator.cc
  host/host.cc
  host/loops.cc
  host/run.cc
  host/schedule.cc
  ir/builder.cc
  ir/cpp_renderer.cc
  ir/intrinsics.cc
  ir/module.cc
  ir/ptx_renderer.cc
  ir/ptx_scalars.cc
  ir/ptx_writer.cc
  plan/assembly.cc
  plan/captures.cc
  plan/device_headers.cc
  plan/knobs.cc
  plan/operands.cc
  plan/parameter_struct.cc
  plan/plan_builder.cc
  plan/sym_int.cc
  planner.cc
  product/epilogue.cc
  product/product.cc
  program/buffers.cc
  program/call.cc
  program/gradient.cc
  program/grouping.cc
  program/index.cc
  program/layers.cc
  program/lowering.cc
  program/panels.cc
  program/products.cc
  program/program.cc
  program/reader.cc
  program/reductions.cc
  program/scatter.cc
  program/storing.cc
  program/tensor_graph.cc
  program/view_functions.cc
  program/views.cc
  program/windows.cc
  source/formula.cc
  source/launch.cc
  source/options.cc
  source/source.cc
  source/tree.cc
)
target_link_libraries(kcd_kernels PUBLIC kcd_expr kcd_proto)
add_subdirectory(attention)
