# The library's parts, each on its own, and a real manager against members played by hand.

manyworld_add_test(NAME unit_tests
  SOURCES channel_trial_test.cpp gpu_gate_test.cpp
          core_test.cpp handshake_test.cpp link_test.cpp ring_test.cpp session_test.cpp
          idle_link_test.cpp spare_buffers_test.cpp tensor_test.cpp thread_quota_test.cpp
          transfer_test.cpp wire_peer.cpp blocks_test.cpp slabs_test.cpp
  LIBRARIES ${MANYWORLD_LAYERS})
# Optimising the assertions takes far longer than running them.
target_compile_options(unit_tests PRIVATE -O0)
