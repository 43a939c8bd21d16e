# Binds artifacts to operands and launches them. It knows nothing of daemons.
add_library(kcd_client_runtime STATIC
  binder.cc
  context.cc
  driver.cc
  host_program.cc
  host_threads.cc
  kernel.cc
  launcher.cc
  layout.cc
  operands.cc
  plan_check.cc
)
target_link_libraries(kcd_client_runtime PUBLIC kcd_client_common PRIVATE ${CMAKE_DL_LIBS})
