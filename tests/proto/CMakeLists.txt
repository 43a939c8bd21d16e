kcd_add_test(proto_test SOURCES kind_test.cc request_file_test.cc support_test.cc LIBRARIES kcd_proto)
