kcd_add_test(bundle_test SOURCES digest_test.cc shelf_test.cc LIBRARIES kcd_client kcd_kernels)
