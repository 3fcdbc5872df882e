# Tests of manyworld/torch.hpp, in a program that links libtorch and so carries a second Gloo.

include(${PROJECT_SOURCE_DIR}/cmake/Torch.cmake)
if(NOT TARGET manyworld_libtorch)
  return()
endif()

# The same library twice: as a module, and as the program's own copy.
set(clash ${CMAKE_CURRENT_BINARY_DIR}/clash)
file(CONFIGURE OUTPUT ${clash}/variable.cpp CONTENT [[
namespace gloo { int variable = 0; }
extern "C" int manyworld_channel_module() { return ++gloo::variable; }
]])
add_library(manyworld_clashing_module MODULE ${clash}/variable.cpp)
set_target_properties(manyworld_clashing_module PROPERTIES
  OUTPUT_NAME manyworld_gloo LIBRARY_OUTPUT_DIRECTORY ${clash})
add_library(manyworld_clashing_copy MODULE ${clash}/variable.cpp)
set_target_properties(manyworld_clashing_copy PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${clash})

# Loading libtorch takes longer than all the cases, so they run in one process.
add_executable(manyworld_torch_test torch_test.cpp)
target_link_libraries(manyworld_torch_test PRIVATE
  manyworld_test_support manyworld_libtorch GTest::gtest_main)
set_target_properties(manyworld_torch_test PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(manyworld_torch_test PRIVATE
  MANYWORLD_CLASHING_MODULES="$<TARGET_FILE_DIR:manyworld_clashing_module>"
  MANYWORLD_CLASHING_COPY="$<TARGET_FILE:manyworld_clashing_copy>")
add_dependencies(manyworld_torch_test manyworld_clashing_module manyworld_clashing_copy)

add_test(NAME Libtorch COMMAND manyworld_torch_test --gtest_filter=-*Cuda*)
set_tests_properties(Libtorch PROPERTIES TIMEOUT 120)
manyworld_add_real_gpu_test(Libtorch manyworld_torch_test "*Cuda*")
