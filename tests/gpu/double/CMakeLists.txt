# The test double of the CUDA driver and of NCCL, under the real libraries' names.

add_library(manyworld_double_cuda SHARED
  context.cpp control.cpp cuda_capture.cpp
  cuda_copies.cpp cuda_devices.cpp cuda_memory.cpp cuda_streams.cpp
  cuda_modules.cpp ptx_parser.cpp ptx_runner.cpp)
target_link_libraries(manyworld_double_cuda PUBLIC manyworld_cuda_headers Threads::Threads)
set_target_properties(manyworld_double_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
set_source_files_properties(ptx_runner.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-O2;-fno-sanitize=all")

add_library(manyworld_double_nccl SHARED
  collective.cpp communicator.cpp fabric.cpp kernel.cpp nccl.cpp)
target_link_libraries(manyworld_double_nccl PRIVATE manyworld_double_cuda)
set_target_properties(manyworld_double_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)

foreach(target manyworld_double_cuda manyworld_double_nccl)
  # A folder of their own, which no program's run path names.
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/lib)
  target_compile_options(${target} PRIVATE -O1)
  # Their detached threads must outlive a dlclose.
  target_link_options(${target} PRIVATE LINKER:-z,nodelete)
endforeach()

# clang-tidy looks for its settings above the unity sources.
configure_file(.clang-tidy .clang-tidy COPYONLY)
