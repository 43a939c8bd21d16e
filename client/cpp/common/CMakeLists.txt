# What every part of the client shares: its options, the signature of a compiler, and the gate
# that forks wait at.
add_library(kcd_client_common STATIC
  fork_gate.cc
  options.cc
)
target_link_libraries(kcd_client_common PUBLIC kcd_proto)
