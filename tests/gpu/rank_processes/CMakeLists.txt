# An NCCL that runs each rank in a process of its own. See README.md.

add_executable(manyworld_nccl_rank rank_main.cpp)
target_link_libraries(manyworld_nccl_rank PRIVATE manyworld_double_nccl)

add_library(manyworld_forwarding_nccl SHARED forwarding_nccl.cpp rank_process.cpp)
target_link_libraries(manyworld_forwarding_nccl PRIVATE ${CMAKE_DL_LIBS})
target_link_options(manyworld_forwarding_nccl PRIVATE LINKER:-z,nodelete)
set_target_properties(manyworld_forwarding_nccl PROPERTIES OUTPUT_NAME libnccl PREFIX "" SUFFIX .so.2)
add_dependencies(manyworld_forwarding_nccl manyworld_nccl_rank)

# The double only gives the linker its names. With no run path, they load the machine's libraries.
foreach(target manyworld_nccl_rank manyworld_forwarding_nccl)
  target_link_libraries(${target} PRIVATE manyworld_double_cuda)
  target_compile_options(${target} PRIVATE -O0)
  set_target_properties(${target} PROPERTIES SKIP_BUILD_RPATH ON
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()

# clang-tidy looks for its settings above the unity sources.
configure_file(.clang-tidy .clang-tidy COPYONLY)
