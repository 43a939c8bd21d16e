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
  host/host.cc
  host/loops.cc
  host/source.cc
  plan/captures.cc
  plan/device_headers.cc
  plan/knobs.cc
  plan/operands.cc
  plan/parameter_struct.cc
  plan/plan_builder.cc
  plan/sym_int.cc
  planner.cc
  pointwise/body.cc
  pointwise/outputs.cc
  pointwise/pointwise.cc
  pointwise/problem.cc
  pointwise/schedule.cc
  pointwise/shape.cc
  pointwise/source.cc
  program/call.cc
  program/gradient.cc
  program/grouping.cc
  program/index.cc
  program/layers.cc
  program/lowering.cc
  program/program.cc
  program/reader.cc
  program/reductions.cc
  program/tensor_graph.cc
  program/view_functions.cc
  program/views.cc
  reduction/reduction.cc
  reduction/schedule.cc
  reduction/source.cc
  source/formula.cc
  source/launch.cc
  source/options.cc
  source/source.cc
  source/tree.cc
)
target_link_libraries(kcd_kernels PUBLIC kcd_expr kcd_proto)
add_subdirectory(attention)
