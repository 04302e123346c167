# Most of a file's compile time goes on headers and templates that its neighbours need too. CMake's own unity files
# hold absolute paths, which ccache cannot share between checkouts, and they take no options of their own.

# Sets `result` to the sources, with each folder's C++ files replaced by one that includes them. A file that already
# has options of its own stays apart.
function(join_by_folder result target)
  set(sources "")
  set(groups "")
  foreach(source IN LISTS ARGN)
    get_source_file_property(options ${source} COMPILE_OPTIONS)
    if(NOT ATTNCHECK_UNITY OR options OR IS_ABSOLUTE ${source} OR NOT source MATCHES "\\.cpp$")
      list(APPEND sources ${source})
      continue()
    endif()
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${source})
    cmake_path(GET path PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    list(APPEND groups ${group})
    string(APPEND includes_${group} "#include \"${path}\"  // NOLINT(bugprone-suspicious-include)\n")
  endforeach()
  list(REMOVE_DUPLICATES groups)
  foreach(group IN LISTS groups)
    set(joined ${PROJECT_BINARY_DIR}/joined/${target}/${group}.cpp)
    file(CONFIGURE OUTPUT ${joined} CONTENT "${includes_${group}}")
    list(APPEND sources ${joined})
    set_property(GLOBAL APPEND PROPERTY ATTNCHECK_JOINED ${target}/${group}.cpp)
  endforeach()
  set(${result} ${sources} PARENT_SCOPE)
endfunction()
