# Installed packages come first; a missing one is downloaded at a pinned version.

if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)  # unpacked files get the present time, so a new version is rebuilt
endif()
include(FetchContent)

# Further arguments go to FetchContent_Declare.
macro(attncheck_dependency package version debian archive)
  find_package(${package} ${version} QUIET CONFIG)
  if(NOT ${package}_FOUND)
    message(STATUS "${package} is not installed (${debian} on Debian and Ubuntu): downloading ${archive}")
    # With no such SOURCE_SUBDIR it only downloads, so that the library can be added with EXCLUDE_FROM_ALL.
    FetchContent_Declare(${package} URL https://${archive}.tar.gz SOURCE_SUBDIR none ${ARGN})
    FetchContent_MakeAvailable(${package})
    string(TOLOWER ${package} lower)
    # Our warning flags are for our code.
    get_directory_property(own_options COMPILE_OPTIONS)
    set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
    add_subdirectory(${${lower}_SOURCE_DIR} ${${lower}_BINARY_DIR} EXCLUDE_FROM_ALL)
    set_directory_properties(PROPERTIES COMPILE_OPTIONS "${own_options}")
  endif()
endmacro()

# The pinned Eigen and RapidCheck ask for a CMake older than version 4 accepts.
set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)  # or Eigen would ignore the next line
set(BUILD_TESTING OFF)
set(EIGEN_BUILD_DOC OFF CACHE BOOL "")
attncheck_dependency(Eigen3 3.4 libeigen3-dev gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0
  URL_HASH SHA256=8586084f71f9bde545ee7fa6d00288b264a2b7ac3607b974e54d13e7162c1c72)
if(NOT TARGET fmt::fmt)
  attncheck_dependency(fmt 8 libfmt-dev github.com/fmtlib/fmt/archive/10.2.1
    URL_HASH SHA256=1250e4cc58bf06ee631567523f48848dc4596133e163f02615c97f78bab6c811)
endif()
attncheck_dependency(nlohmann_json 3.10 nlohmann-json3-dev github.com/nlohmann/json/archive/v3.11.3
  URL_HASH SHA256=0d8ef5af7f9794e3263480193c491549b2ba6cc74bb018906202ada498a79406)
attncheck_dependency(CLI11 2.1 libcli11-dev github.com/CLIUtils/CLI11/archive/v2.4.2
  URL_HASH SHA256=f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
attncheck_dependency(rapidcheck "" librapidcheck-dev
  github.com/emil-e/rapidcheck/archive/08b505857e32d52a20b2240b5125d937d67a6d86)
if(ATTNCHECK_TESTS)
  attncheck_dependency(GTest 1.11 libgtest-dev github.com/google/googletest/archive/v1.14.0
    URL_HASH SHA256=8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
endif()

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
