# The demos, run as real processes, and the machinery under them.

if(NOT MANYWORLD_BUILD_EXAMPLES)
  return()
endif()

manyworld_add_test(NAME demo_tests
  SOURCES chaos_demo_test.cpp demo.cpp faults_test.cpp network.cpp tools_test.cpp usage_test.cpp
  LIBRARIES manyworld_chaos manyworld_process manyworld_test_support)
add_dependencies(demo_tests single_world multi_world)
set_property(SOURCE demo.cpp PROPERTY COMPILE_DEFINITIONS
  MANYWORLD_SINGLE_WORLD="$<TARGET_FILE:single_world>"
  MANYWORLD_MULTI_WORLD="$<TARGET_FILE:multi_world>")
