target_sources(kcdctl PRIVATE commands.cc export.cc import.cc inspect.cc)
