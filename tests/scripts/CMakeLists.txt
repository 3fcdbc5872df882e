# Scripts of interleavings, played to the pure cores.

manyworld_add_test(NAME script_tests
  SOURCES burst_test.cpp flow_test.cpp gate_test.cpp joining_test.cpp link_turns_test.cpp
          tag_list_test.cpp window_test.cpp watchdog_test.cpp
  LIBRARIES ${MANYWORLD_LAYERS})
# Optimising the assertions takes far longer than running them.
target_compile_options(script_tests PRIVATE -O0)

add_test(NAME Protocol.CallsNoLockClockThreadOrSocket
         COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/protocol_is_pure.sh $<TARGET_OBJECTS:manyworld_protocol>
         COMMAND_EXPAND_LISTS)
