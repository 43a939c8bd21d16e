# kcd_check_includes(FOLDER...) makes the build fail unless the includes under those folders follow
# their targets' links. check_includes.py has the rules.

function(kcd_describe_targets folder description)
  get_property(targets DIRECTORY ${folder} PROPERTY BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    get_property(names TARGET ${target} PROPERTY SOURCES)
    get_property(libraries TARGET ${target} PROPERTY LINK_LIBRARIES)
    set(sources "")
    foreach(name ${names})
      cmake_path(ABSOLUTE_PATH name BASE_DIRECTORY ${folder} NORMALIZE)
      list(APPEND sources ${name})
    endforeach()
    string(APPEND ${description} "${target}\t${sources}\t${libraries}\n")
  endforeach()
  get_property(inner_folders DIRECTORY ${folder} PROPERTY SUBDIRECTORIES)
  foreach(inner ${inner_folders})
    kcd_describe_targets(${inner} ${description})
  endforeach()
  set(${description} "${${description}}" PARENT_SCOPE)
endfunction()

function(kcd_check_includes)
  set(text "")
  foreach(part ${ARGN})
    kcd_describe_targets(${PROJECT_SOURCE_DIR}/${part} text)
  endforeach()
  set(description ${PROJECT_BINARY_DIR}/targets.tsv)
  file(WRITE ${description} "${text}")

  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  set(script ${PROJECT_SOURCE_DIR}/scripts/check_includes.py)
  add_custom_target(check_includes ALL
    COMMAND Python3::Interpreter ${script} ${PROJECT_SOURCE_DIR} ${description}
    VERBATIM)
endfunction()
