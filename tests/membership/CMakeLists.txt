# Joining and leaving in crowds: many ranks, few descriptors, members that move or stay away.

manyworld_add_test(NAME manyworld_membership_test
  SOURCES deserted_test.cpp descriptors_test.cpp kept_waiting_test.cpp large_world_test.cpp
          moved_test.cpp
  LIBRARIES manyworld_chaos manyworld_test_driven manyworld_test_names)

manyworld_add_test(NAME manyworld_dials_test
  SOURCES dials_test.cpp places_test.cpp ../unit/wire_peer.cpp
  LIBRARIES ${MANYWORLD_LAYERS})
# Optimising the assertions takes far longer than running them.
target_compile_options(manyworld_dials_test PRIVATE -O0)
