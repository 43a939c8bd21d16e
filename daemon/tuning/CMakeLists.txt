target_sources(kcd_daemon PRIVATE record_store.cc service.cc)
