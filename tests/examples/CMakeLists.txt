# The short examples, run as real processes and under real launchers.

if(NOT MANYWORLD_BUILD_EXAMPLES)
  return()
endif()

manyworld_add_test(NAME example_tests SOURCES examples_test.cpp LIBRARIES manyworld_process)
add_dependencies(example_tests send_recv smoke collectives collectives_multi_world survivors
                 conversation manyworld_command)
target_compile_definitions(example_tests PRIVATE MANYWORLD_BIN="$<TARGET_FILE_DIR:collectives>"
                                                 MANYWORLD_COMMAND="$<TARGET_FILE:manyworld_command>")
target_compile_options(example_tests PRIVATE -O0)
