target_sources(kcd_client PRIVATE
  calls.cc comparer.cc contest.cc key.cc layer.cc records.cc tuner.cc workbench.cc)
target_sources(kcd_c_api PRIVATE c_api.cc)
