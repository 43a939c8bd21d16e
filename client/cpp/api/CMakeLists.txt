# The functions that include/kcd declares.
add_library(kcd_c_api OBJECT
  bundle.cc
  c_api.cc
  tuning.cc
)
target_include_directories(kcd_c_api PUBLIC ../include)
target_link_libraries(kcd_c_api PUBLIC kcd_client)
