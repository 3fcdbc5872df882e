# What the conformance and chaos suites share. It uses the public API alone.

add_library(manyworld_test_support STATIC
  fixture.cpp gpus.cpp payloads.cpp proxy.cpp routes.cpp sockets.cpp test_manager.cpp usage.cpp
  wait.cpp)
target_include_directories(manyworld_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(manyworld_test_support
  PUBLIC manyworld::manyworld manyworld_process GTest::gtest Threads::Threads ${CMAKE_DL_LIBS})
if(MANYWORLD_SANITIZE)
  target_compile_definitions(manyworld_test_support PUBLIC MANYWORLD_TEST_SANITIZED)
endif()
if(TARGET manyworld_gloo_library)
  target_compile_definitions(manyworld_test_support PUBLIC MANYWORLD_TEST_GLOO)
endif()
if(MANYWORLD_HAS_CUDA)
  target_compile_definitions(manyworld_test_support PRIVATE
    MANYWORLD_TEST_DOUBLE="$<TARGET_FILE_DIR:manyworld_double_cuda>")
  add_dependencies(manyworld_test_support manyworld_double_nccl)
endif()

# Test bodies gain nothing from the optimiser, which triples the time that they take to compile.
target_compile_options(manyworld_test_support INTERFACE -O0)

# An object library, so that its getaddrinfo is linked whether or not a test refers to it.
add_library(manyworld_test_names OBJECT names.cpp)
target_link_libraries(manyworld_test_names PUBLIC manyworld_test_support ${CMAKE_DL_LIBS})
