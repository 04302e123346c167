# The runtime is linked statically and the driver not at all, so the plug-ins load on any machine.
find_package(CUDAToolkit REQUIRED)

# Before 3.25.2, CMake does not know the flag for C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
if(ATTNCHECK_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()

add_library(attncheck_cuda_hopper OBJECT
  hopper/backward.cu hopper/dq_rounding.cu hopper/forward.cu hopper/rope.cu hopper/statistics.cu hopper/token_survey.cu
  hopper/attention.cpp hopper/layouts.cpp hopper/decode/decode.cu hopper/decode/merge.cu hopper/decode/plan.cpp
  hopper/serving.cpp hopper/prefill/plan.cpp hopper/prefill/row_tiles.cu)
set_target_properties(attncheck_cuda_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_link_libraries(attncheck_cuda_hopper PUBLIC attncheck_kernel_common CUDA::cudart_static)
option(ATTNCHECK_ALL_CONFIGS "Build every launch configuration of cuda-hopper, for attncheck tune" OFF)
if(ATTNCHECK_ALL_CONFIGS)
  target_compile_definitions(attncheck_cuda_hopper PUBLIC ATTNCHECK_ALL_CONFIGS)
endif()

# A program may link this and call the kernels without the harness.
attncheck_library(attncheck_cuda common/mover.cu portable/backward.cu portable/forward.cu portable/merge.cu
  portable/rope.cu portable/rope_qk.cu portable/serving.cu)
target_link_libraries(attncheck_cuda PUBLIC attncheck_cuda_hopper)

attncheck_plugin(cuda plugin.cpp)
target_link_libraries(plugin_cuda PRIVATE attncheck_cuda)

attncheck_plugin(cuda_faults ../faults/cuda/faults.cu)
attncheck_plugin(cuda_variants ../faults/cuda/variants.cu)

if(ATTNCHECK_TESTS)
  add_executable(cuda_standalone tests/standalone.cpp)
  target_link_libraries(cuda_standalone PRIVATE attncheck_cuda)
  add_test(NAME Cuda.AProgramCallsTheKernelsWithoutTheHarness COMMAND cuda_standalone)
  set_tests_properties(Cuda.AProgramCallsTheKernelsWithoutTheHarness PROPERTIES SKIP_RETURN_CODE 77)
endif()
