# Reaches a daemon, and starts one if need be. No other part of the client uses gRPC.
add_library(kcd_client_connection STATIC
  channel.cc
  channel_connect.cc
  child.cc
  connection.cc
  frozen.cc
  own_daemon.cc
  relay.cc
  start_lock.cc
)
target_link_libraries(kcd_client_connection PUBLIC kcd_client_common PRIVATE kcd_grpc)
