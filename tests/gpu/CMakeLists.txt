# The GPU tests, and the double of CUDA and NCCL on which they run where there is no GPU.

if(NOT MANYWORLD_HAS_CUDA)
  return()
endif()

add_subdirectory(double)

manyworld_add_test(NAME manyworld_double_test
  SOURCES double_test.cpp
  LIBRARIES manyworld_double_cuda manyworld_double_nccl)
target_compile_options(manyworld_double_test PRIVATE -O1)
