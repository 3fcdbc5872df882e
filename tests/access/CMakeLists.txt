# Who may join, between network namespaces, and the encrypted link on a network that meddles.

manyworld_add_test(NAME manyworld_access_test
  SOURCES encrypted_link_test.cpp namespaces_test.cpp
  LIBRARIES manyworld_chaos manyworld_test_driven)
