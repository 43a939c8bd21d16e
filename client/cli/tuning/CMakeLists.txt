target_sources(kcdctl PRIVATE commands.cc tune.cc)
