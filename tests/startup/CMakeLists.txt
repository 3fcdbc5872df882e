# Start-up from the environment, a file and torch's store, and under real launchers.

add_executable(startup_rank rank_main.cpp)
target_link_libraries(startup_rank PRIVATE manyworld::manyworld)
target_compile_options(startup_rank PRIVATE -O0)

manyworld_add_test(NAME startup_tests
  SOURCES startup_test.cpp mock_store.cpp
  LIBRARIES manyworld_process manyworld_test_support)
add_dependencies(startup_tests startup_rank)
target_compile_definitions(startup_tests PRIVATE MANYWORLD_RANK="$<TARGET_FILE:startup_rank>")
