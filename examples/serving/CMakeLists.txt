# The serving examples. The pipeline needs a libtorch.

add_executable(conversation conversation.cpp)
target_link_libraries(conversation PRIVATE manyworld::serving)

include(${PROJECT_SOURCE_DIR}/cmake/Torch.cmake)
if(NOT TARGET manyworld_libtorch)
  return()
endif()

add_executable(torch_pipeline torch_pipeline.cpp)
target_link_libraries(torch_pipeline PRIVATE manyworld::serving manyworld_libtorch)
# The work is done inside libtorch, and optimising its headers takes long.
target_compile_options(torch_pipeline PRIVATE -O0)
