# The collectives' contract, on every backend.

add_executable(manyworld_collective_rank rank_main.cpp)
target_link_libraries(manyworld_collective_rank PRIVATE manyworld::manyworld)
set_target_properties(manyworld_collective_rank PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

manyworld_add_test(NAME manyworld_collectives_test
  SOURCES faults_test.cpp reference.cpp results_test.cpp small_calls_test.cpp
  LIBRARIES manyworld_test_support manyworld_process)
add_dependencies(manyworld_collectives_test manyworld_collective_rank)
set_source_files_properties(faults_test.cpp PROPERTIES
  COMPILE_DEFINITIONS MANYWORLD_RANK="$<TARGET_FILE:manyworld_collective_rank>")
