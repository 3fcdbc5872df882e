# The GPU tests, and the double of CUDA and NCCL on which they run where there is no GPU.

if(NOT MANYWORLD_HAS_CUDA)
  return()
endif()

add_subdirectory(double)

manyworld_add_test(NAME manyworld_double_test
  SOURCES double_test.cpp
  LIBRARIES manyworld_double_cuda manyworld_double_nccl)
target_compile_options(manyworld_double_test PRIVATE -O1)

# The loader stops at the first file of the right name, so these hide a library on any machine.
set(broken ${CMAKE_CURRENT_BINARY_DIR}/broken)
file(WRITE ${broken}/libcuda/libcuda.so.1 "")
file(WRITE ${broken}/libnccl/libnccl.so.2 "")

add_library(manyworld_every_collective STATIC every_collective.cpp)
target_link_libraries(manyworld_every_collective PUBLIC manyworld_test_support)

add_executable(manyworld_gpu_remote remote_main.cpp)
target_link_libraries(manyworld_gpu_remote PRIVATE manyworld_every_collective)
set_target_properties(manyworld_gpu_remote PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

manyworld_add_test(NAME manyworld_gpu_test
  SOURCES
    driver.cpp
    remote.cpp
    suite.cpp
    bad_input_test.cpp
    collectives_test.cpp
    faults_test.cpp
    isolation_test.cpp
    messages_test.cpp
    routes_test.cpp
    streams_test.cpp
  LIBRARIES manyworld_every_collective manyworld_process manyworld_cuda_headers)
add_dependencies(manyworld_gpu_test manyworld_gpu_remote)
set_source_files_properties(remote.cpp PROPERTIES COMPILE_DEFINITIONS
  "MANYWORLD_REMOTE=\"$<TARGET_FILE:manyworld_gpu_remote>\";MANYWORLD_BROKEN_LIBRARIES=\"${broken}\"")

manyworld_add_real_gpu_test(Setups manyworld_gpu_test "-GpuRoutes.*")
foreach(route cuda_ipc nccl staged)
  manyworld_add_real_gpu_test(Routes/${route} manyworld_gpu_test "GpuRoutes.*/${route}")
  manyworld_add_real_gpu_test(Conformance/${route} manyworld_conformance_test "*/${route}")
endforeach()
