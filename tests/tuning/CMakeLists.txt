kcd_add_test(tuning_test SOURCES tuning_test.cc LIBRARIES kcd_client kcd_kernels)
