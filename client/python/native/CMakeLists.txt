# The Python package's warm path. It goes beside libkcd, where the package looks for it. It links
# neither Python, PyTorch nor libkcd, so one file serves every version of them.
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

add_library(kcd_python MODULE launch.cc module.cc operands.cc snapshot.cc)
target_include_directories(kcd_python PRIVATE ../../cpp/include)
target_link_libraries(kcd_python PRIVATE Python3::Module)
# At exit, Python unwinds the stack of a thread that asks for the GIL. No destructor may run then.
target_compile_options(kcd_python PRIVATE -fno-exceptions)
set_target_properties(kcd_python PROPERTIES
  OUTPUT_NAME python PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/kcd)
add_dependencies(libkcd kcd_python)
install(TARGETS kcd_python DESTINATION ${CMAKE_INSTALL_LIBDIR}/kcd)
