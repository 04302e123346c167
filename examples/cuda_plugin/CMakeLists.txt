# cmake -B build -DCMAKE_PREFIX_PATH=/where/attncheck/is/installed && cmake --build build && ctest --test-dir build
cmake_minimum_required(VERSION 3.22)
set(CMAKE_CUDA_ARCHITECTURES 80 CACHE STRING "")
project(my_attention LANGUAGES CXX CUDA)
enable_testing()

find_package(attncheck REQUIRED)

add_library(my_attention MODULE attention.cu)
attncheck_add_gate(my_attention SKIP_WITHOUT_GPU OPTIONS --cases 2000)
