# Faults with real processes and real signals.

manyworld_add_test(NAME manyworld_chaos_test
  SOURCES
    suite.cpp
    crashes_test.cpp
    freezes_test.cpp
    limits_test.cpp
    network_test.cpp
    process_test.cpp
    transfers_test.cpp
  LIBRARIES manyworld_test_driven)

# It takes 8 GiB and every core, so nothing runs beside it.
manyworld_add_test(NAME manyworld_huge_test
  SOURCES huge_test.cpp
  LIBRARIES manyworld_test_support
  TIMEOUT 600
  PROPERTIES RUN_SERIAL TRUE)
