add_library(kcd_tools STATIC attention.cc fused.cc tools.cc)
target_link_libraries(kcd_tools PUBLIC kcd_reference)
