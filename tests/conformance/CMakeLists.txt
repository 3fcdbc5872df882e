# The public API's contract, with several managers in one process.

manyworld_add_test(NAME manyworld_conformance_test
  SOURCES
    suite.cpp
    addresses_test.cpp
    bad_input_test.cpp
    blocks_test.cpp
    budget_test.cpp
    cut_off_test.cpp
    dropped_test.cpp
    inbox_test.cpp
    isolation_test.cpp
    leave_test.cpp
    membership_test.cpp
    messages_test.cpp
    order_test.cpp
    property_test.cpp
    short_cut_test.cpp
    work_test.cpp
  LIBRARIES manyworld_test_support manyworld_test_names)
