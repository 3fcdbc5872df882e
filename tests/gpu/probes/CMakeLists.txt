# Experiments on the driver and NCCL, for the habits that the double and the library assume. They
# print what they find, so only the bundle runs them.

add_executable(manyworld_gpu_probes
  ../driver.cpp ../suite.cpp probe.cpp driver_probes.cpp machine.cpp nccl_probes.cpp world_probes.cpp)
target_link_libraries(manyworld_gpu_probes PRIVATE
  manyworld_test_driven manyworld_cuda_headers GTest::gtest_main)
target_compile_definitions(manyworld_gpu_probes PRIVATE MANYWORLD_BROKEN_LIBRARIES="${broken}")
set_target_properties(manyworld_gpu_probes PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
