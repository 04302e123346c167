# Installed packages come first; a missing one is downloaded at a pinned version.

include(FetchContent)

macro(attncheck_dependency package version archive)
  find_package(${package} ${version} QUIET CONFIG)
  if(NOT ${package}_FOUND)
    message(STATUS "${package} is not installed: downloading ${archive}")
    FetchContent_Declare(${package} URL https://${archive}.tar.gz)
    FetchContent_GetProperties(${package})
    string(TOLOWER ${package} lower)
    if(NOT ${lower}_POPULATED)
      FetchContent_Populate(${package})
      # Our warning flags are for our code.
      get_directory_property(own_options COMPILE_OPTIONS)
      set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
      add_subdirectory(${${lower}_SOURCE_DIR} ${${lower}_BINARY_DIR} EXCLUDE_FROM_ALL)
      set_directory_properties(PROPERTIES COMPILE_OPTIONS "${own_options}")
    endif()
  endif()
endmacro()

# The pinned Eigen and RapidCheck ask for a CMake older than version 4 accepts.
set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
set(BUILD_TESTING OFF)
set(EIGEN_BUILD_DOC OFF CACHE BOOL "")
attncheck_dependency(Eigen3 3.4 gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0)
attncheck_dependency(fmt 8 github.com/fmtlib/fmt/archive/10.2.1)
attncheck_dependency(nlohmann_json 3.10 github.com/nlohmann/json/archive/v3.11.3)
attncheck_dependency(CLI11 2.1 github.com/CLIUtils/CLI11/archive/v2.4.2)
attncheck_dependency(rapidcheck "" github.com/emil-e/rapidcheck/archive/08b5058)
if(ATTNCHECK_TESTS)
  attncheck_dependency(GTest 1.11 github.com/google/googletest/archive/v1.14.0)
endif()

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
