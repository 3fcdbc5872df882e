# The demos, run as real processes, and the machinery under them.

if(NOT MANYWORLD_BUILD_EXAMPLES)
  return()
endif()

add_library(manyworld_test_demo STATIC demo.cpp)
target_link_libraries(manyworld_test_demo PUBLIC manyworld_process manyworld_test_support)

manyworld_add_test(NAME demo_tests
  SOURCES chaos_demo_test.cpp faults_test.cpp tools_test.cpp usage_test.cpp
  LIBRARIES manyworld_chaos manyworld_test_demo)
add_dependencies(demo_tests single_world multi_world)
set_property(SOURCE demo.cpp PROPERTY COMPILE_DEFINITIONS
  MANYWORLD_SINGLE_WORLD="$<TARGET_FILE:single_world>"
  MANYWORLD_MULTI_WORLD="$<TARGET_FILE:multi_world>")

if(MANYWORLD_HAS_CUDA)
  target_sources(demo_tests PRIVATE gpu_test.cpp)
endif()
