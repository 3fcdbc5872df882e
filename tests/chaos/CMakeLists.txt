# Faults with real processes and real signals.

add_executable(manyworld_puppet puppet_main.cpp)
target_link_libraries(manyworld_puppet PRIVATE manyworld_test_support)
set_target_properties(manyworld_puppet PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

manyworld_add_test(NAME manyworld_chaos_test
  SOURCES
    puppet.cpp
    suite.cpp
    crashes_test.cpp
    freezes_test.cpp
    limits_test.cpp
    network_test.cpp
    process_test.cpp
    transfers_test.cpp
  LIBRARIES manyworld_test_support manyworld_process)
add_dependencies(manyworld_chaos_test manyworld_puppet)
set_source_files_properties(puppet.cpp PROPERTIES
  COMPILE_DEFINITIONS MANYWORLD_PUPPET="$<TARGET_FILE:manyworld_puppet>")

# It takes 8 GiB and every core, so nothing runs beside it.
manyworld_add_test(NAME manyworld_huge_test
  SOURCES huge_test.cpp
  LIBRARIES manyworld_test_support
  TIMEOUT 600
  PROPERTIES RUN_SERIAL TRUE)
