# World::shrink where threads and processes meet. python/tests/test_shrink.py has its contract.

manyworld_add_test(NAME manyworld_shrink_test SOURCES shrink_test.cpp
  LIBRARIES manyworld_test_driven)
