# Times a kernel's configurations, and has kernels follow the records of that.
add_library(kcd_client_tuning STATIC
  benchmark_stream.cc
  calls.cc
  comparer.cc
  key.cc
  layer.cc
  records.cc
  selection.cc
  tuned_kernel.cc
  tuner.cc
)
target_link_libraries(kcd_client_tuning PUBLIC kcd_client_connection kcd_client_runtime)
