add_library(kcd_ptx_interpreter STATIC ptx/interpreter.cc ptx/operations.cc ptx/program.cc)
target_link_libraries(kcd_ptx_interpreter PUBLIC kcd_base)
target_compile_options(kcd_ptx_interpreter PRIVATE -O1 -frounding-math -ffp-contract=off)
add_library(kcd_host_kernel STATIC gpu_module.cc host_kernel.cc simulator.cc)
target_link_libraries(kcd_host_kernel PUBLIC kcd_client kcd_kernels kcd_test_support
                      PRIVATE kcd_ptx_interpreter kcd_worker_protocol)
target_compile_definitions(kcd_host_kernel PRIVATE KCD_CXX_COMPILER="${CMAKE_CXX_COMPILER}")
kcd_add_test(expr_test SOURCES expr_test.cc LIBRARIES kcd_expr)
kcd_add_test(scalar_test SOURCES scalar_test.cc LIBRARIES kcd_host_kernel rapidcheck)
kcd_add_test(pointwise_test SOURCES pointwise_test.cc LIBRARIES kcd_host_kernel)
kcd_add_test(random_kernel_test SOURCES random_kernel_test.cc gpu_kernel.cc
             LIBRARIES kcd_host_kernel kcd_cli_support rapidcheck)
kcd_add_test(program_test SOURCES program_test.cc LIBRARIES kcd_host_kernel kcd_reference)
kcd_add_test(min_max_guard_test SOURCES min_max_guard_test.cc
             LIBRARIES kcd_kernels kcd_ptx_interpreter kcd_worker_protocol)
kcd_add_test(attention_test SOURCES attention_test.cc LIBRARIES kcd_client kcd_kernels rapidcheck)
