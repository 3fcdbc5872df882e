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

# The kernel must assemble for every generation of GPU that this toolkit knows.
find_program(MANYWORLD_PTXAS ptxas HINTS ${MANYWORLD_CUDA_INCLUDE_DIR}/../bin)
if(MANYWORLD_PTXAS)
  execute_process(COMMAND ${MANYWORLD_PTXAS} --help OUTPUT_VARIABLE ptxas_help)
  foreach(architecture sm_70 sm_75 sm_80 sm_90 sm_100 sm_120)
    if(ptxas_help MATCHES "'${architecture}'")
      add_test(NAME CopyKernel.Assembles/${architecture}
        COMMAND ${MANYWORLD_PTXAS} --warning-as-error --gpu-name ${architecture}
                ${PROJECT_SOURCE_DIR}/src/gpu/cuda/copy_kernel.ptx -o ${architecture}.cubin)
    endif()
  endforeach()
endif()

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
    copies_test.cpp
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
