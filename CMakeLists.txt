cmake_minimum_required(VERSION 3.22)
project(attncheck VERSION 0.1.0 LANGUAGES C CXX)

option(ATTNCHECK_CUDA "Build the CUDA kernels when nvcc is found" ON)
option(ATTNCHECK_TESTS "Build the tests" ON)
option(ATTNCHECK_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(ATTNCHECK_WERROR "Treat warnings as errors" OFF)

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

add_subdirectory(reference)
add_subdirectory(kernels)
add_subdirectory(fuzz)
add_subdirectory(reports)
add_subdirectory(cli)
