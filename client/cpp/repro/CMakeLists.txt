target_sources(kcd_client PRIVATE file.cc folder.cc helper.cc layer.cc recorder.cc settings.cc)
