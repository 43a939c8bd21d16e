kcd_add_test(bundle_test SOURCES digest_test.cc bundle_set_test.cc LIBRARIES kcd_client kcd_kernels)
kcd_add_test(stored_test SOURCES stored_test.cc LIBRARIES kcd_cache)
