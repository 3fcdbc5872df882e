# Members on two hosts with a slow link between them, which needs root, and that link itself.

manyworld_add_test(NAME manyworld_network_test
  SOURCES busy_link_test.cpp early_send_test.cpp lost_packets_test.cpp slow_link_test.cpp
    two_hosts.cpp
  LIBRARIES manyworld_slow_link manyworld_test_driven)
