# Machinery that the demos, the benchmark and the tests share.

add_library(manyworld_process STATIC process/child.cpp)
target_include_directories(manyworld_process PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(manyworld_process PUBLIC Threads::Threads)
