# What find_package(kcd) reads in the Python package, whose folder is laid out as a prefix is.
if(NOT TARGET kcd::kcd)
  get_filename_component(_kcd_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(kcd::kcd SHARED IMPORTED)
  set_target_properties(kcd::kcd PROPERTIES
    IMPORTED_LOCATION "${_kcd_prefix}/lib/libkcd.so.1"
    IMPORTED_SONAME libkcd.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_kcd_prefix}/include")
  unset(_kcd_prefix)
endif()
