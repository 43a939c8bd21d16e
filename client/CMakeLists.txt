add_subdirectory(cpp)
add_subdirectory(cli)
add_subdirectory(python/native)
