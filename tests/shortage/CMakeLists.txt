# Allocations and thread starts that fail. It replaces the allocator, and so is a program of its own.

manyworld_add_test(NAME manyworld_shortage_test
  SOURCES injection.cpp scenarios.cpp shortage_test.cpp
  LIBRARIES manyworld_test_support manyworld::serving)
set_target_properties(manyworld_shortage_test PROPERTIES ENABLE_EXPORTS ON)
