# The Python package's warm path. It goes beside libkcd, where the package looks for it. It links
# neither Python, PyTorch nor libkcd, so one file serves every version of them.
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

add_library(kcd_python MODULE launch.cc module.cc operands.cc snapshot.cc)
target_include_directories(kcd_python PRIVATE ../../cpp/include)
target_link_libraries(kcd_python PRIVATE Python3::Module)
# At exit, Python unwinds the stack of a thread that asks for the GIL. No destructor may run then.
target_compile_options(kcd_python PRIVATE -fno-exceptions)
# A free-threaded Python has no stable interface, and would crash on another's file.
set(name python)
if(Python3_SOABI MATCHES "^cpython-[0-9]+t")
  set(name python.${Python3_SOABI})
endif()
set_target_properties(kcd_python PROPERTIES
  OUTPUT_NAME ${name} PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/kcd)
add_dependencies(libkcd kcd_python)
install(TARGETS kcd_python DESTINATION ${CMAKE_INSTALL_LIBDIR}/kcd)
