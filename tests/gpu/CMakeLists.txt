# The GPU tests, and the double of CUDA and NCCL on which they run where there is no GPU.

if(NOT MANYWORLD_HAS_CUDA)
  return()
endif()

add_subdirectory(double)
add_subdirectory(rank_processes)

manyworld_add_test(NAME manyworld_double_test
  SOURCES double_test.cpp
  LIBRARIES manyworld_double_cuda manyworld_double_nccl)
target_compile_options(manyworld_double_test PRIVATE -O1)

# The loader stops at the first file of the right name, so these hide a library on any machine.
set(broken ${CMAKE_CURRENT_BINARY_DIR}/broken)
file(WRITE ${broken}/libcuda/libcuda.so.1 "")
file(WRITE ${broken}/libnccl/libnccl.so.2 "")

manyworld_add_test(NAME manyworld_gpu_test
  SOURCES
    driver.cpp
    suite.cpp
    aborts_test.cpp
    bad_input_test.cpp
    blocks_test.cpp
    collectives_test.cpp
    encryption_test.cpp
    fallback_test.cpp
    faults_test.cpp
    graphs_test.cpp
    in_flight_test.cpp
    isolation_test.cpp
    memory_test.cpp
    messages_test.cpp
    routes_test.cpp
    streams_test.cpp
  LIBRARIES manyworld_every_collective manyworld_test_driven manyworld_cuda_headers)
target_compile_definitions(manyworld_gpu_test PRIVATE MANYWORLD_BROKEN_LIBRARIES="${broken}")

add_subdirectory(probes)
add_subdirectory(bundle)
