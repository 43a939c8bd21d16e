target_sources(kcd_client PRIVATE layer.cc records.cc)
