target_sources(kcd_client PRIVATE layer.cc shelf.cc used_artifacts.cc)
target_sources(kcd_c_api PRIVATE c_api.cc)
