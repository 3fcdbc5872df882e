# What the suites share. It uses the public API alone.

add_library(manyworld_test_support STATIC
  built_file.cpp fixture.cpp gpus.cpp payloads.cpp prometheus.cpp proxy.cpp routes.cpp sockets.cpp
  test_manager.cpp usage.cpp wait.cpp)
target_compile_definitions(manyworld_test_support PRIVATE MANYWORLD_BUILD_DIR="${PROJECT_BINARY_DIR}")
target_include_directories(manyworld_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(manyworld_test_support
  PUBLIC manyworld::manyworld manyworld_process manyworld_translated_ports GTest::gtest
         Threads::Threads ${CMAKE_DL_LIBS} $<$<CXX_COMPILER_ID:Clang>:atomic>)
if(MANYWORLD_SANITIZE)
  target_compile_definitions(manyworld_test_support PUBLIC MANYWORLD_TEST_SANITIZED)
endif()
if(TARGET manyworld_gloo_library)
  target_compile_definitions(manyworld_test_support PUBLIC MANYWORLD_TEST_GLOO)
endif()
if(MANYWORLD_HAS_CUDA)
  target_compile_definitions(manyworld_test_support PRIVATE
    MANYWORLD_TEST_DOUBLE="$<TARGET_FILE_DIR:manyworld_double_cuda>"
    MANYWORLD_TEST_FORWARDING_NCCL="$<TARGET_FILE:manyworld_forwarding_nccl>")
  add_dependencies(manyworld_test_support manyworld_double_nccl manyworld_forwarding_nccl)
endif()

# Test bodies gain nothing from the optimiser, which triples the time that they take to compile.
target_compile_options(manyworld_test_support INTERFACE -O0)

# An object library, so that its getaddrinfo is linked whether or not a test refers to it.
add_library(manyworld_test_names OBJECT names.cpp)
target_link_libraries(manyworld_test_names PUBLIC manyworld_test_support ${CMAKE_DL_LIBS})

# DrivenProcess, and the program that it starts.
add_library(manyworld_every_collective STATIC every_collective.cpp)
target_link_libraries(manyworld_every_collective PUBLIC manyworld_test_support)

add_executable(manyworld_driven_process driven_process_main.cpp)
target_link_libraries(manyworld_driven_process PRIVATE manyworld_every_collective)
set_target_properties(manyworld_driven_process PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_library(manyworld_test_driven STATIC driven_process.cpp)
target_link_libraries(manyworld_test_driven PUBLIC manyworld_test_support)
target_compile_definitions(manyworld_test_driven PRIVATE
  MANYWORLD_DRIVEN_PROCESS="$<TARGET_FILE:manyworld_driven_process>")
add_dependencies(manyworld_test_driven manyworld_driven_process)
