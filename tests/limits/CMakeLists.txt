# The limits on messages, the metrics, and how a peer's death is noticed before its sockets close.

manyworld_add_test(NAME manyworld_limits_test
  SOURCES limits_test.cpp metrics_test.cpp resources_test.cpp
  LIBRARIES manyworld_test_support manyworld_process)

add_executable(manyworld_victim victim_main.cpp)
target_link_libraries(manyworld_victim PRIVATE manyworld::manyworld)
set_target_properties(manyworld_victim PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

manyworld_add_test(NAME manyworld_deaths_test
  SOURCES deaths_test.cpp ../unit/wire_peer.cpp
  LIBRARIES ${MANYWORLD_LAYERS} manyworld_process)
add_dependencies(manyworld_deaths_test manyworld_victim)
set_source_files_properties(deaths_test.cpp PROPERTIES
  COMPILE_DEFINITIONS MANYWORLD_VICTIM="$<TARGET_FILE:manyworld_victim>")

# Optimising the assertions takes far longer than running them.
target_compile_options(manyworld_limits_test PRIVATE -O0)
target_compile_options(manyworld_deaths_test PRIVATE -O0)
