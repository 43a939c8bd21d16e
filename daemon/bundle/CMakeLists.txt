target_sources(kcd_daemon PRIVATE catalog.cc service.cc)
