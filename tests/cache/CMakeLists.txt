kcd_add_test(cache_test SOURCES cache_test.cc remote_test.cc LIBRARIES kcd_cache)
