# The token, the status query and the limits of a listener: between real managers, and against a
# peer that is played by hand.

manyworld_add_test(NAME guard_tests
  SOURCES guard_test.cpp tls_test.cpp ../unit/wire_peer.cpp
  LIBRARIES ${MANYWORLD_LAYERS})
target_compile_options(guard_tests PRIVATE -O0)
