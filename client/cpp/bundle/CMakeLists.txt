# Serves requests from bundles, and saves them. A bundle also carries tuning records.
add_library(kcd_client_bundle STATIC
  bundle_set.cc
  layer.cc
  used_artifacts.cc
)
target_link_libraries(kcd_client_bundle PUBLIC kcd_client_runtime PRIVATE kcd_client_tuning)
