# What every part of the client shares: its options, and the signature of a compiler.
add_library(kcd_client_common STATIC
  options.cc
)
target_link_libraries(kcd_client_common PUBLIC kcd_proto)
