# Machinery that the command, the demos, the benchmark and the tests share.

add_library(manyworld_process STATIC
  process/child.cpp process/descriptor.cpp process/interrupts.cpp process/output.cpp
  process/process_set.cpp process/scratch.cpp process/side_groups.cpp)
target_include_directories(manyworld_process PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(manyworld_process PUBLIC Threads::Threads)

# The library does not export its text functions, and the tools must escape text just as it does.
add_library(manyworld_text STATIC
  text/arguments.cpp text/format.cpp text/token_check.cpp
  ${PROJECT_SOURCE_DIR}/src/core/environment.cpp ${PROJECT_SOURCE_DIR}/src/core/text.cpp)
target_include_directories(manyworld_text PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
manyworld_expose_headers(manyworld_text PUBLIC core src/core)
target_link_libraries(manyworld_text PUBLIC manyworld::manyworld)

add_library(manyworld_chaos STATIC
  chaos/event_file.cpp chaos/html_report.cpp chaos/network.cpp chaos/payload.cpp chaos/schedule.cpp
  chaos/stream_checker.cpp chaos/summary.cpp chaos/timeline.cpp)
target_link_libraries(manyworld_chaos PUBLIC manyworld_process manyworld_text)

add_library(manyworld_slow_link STATIC
  chaos/delay_line.cpp chaos/network_namespace.cpp chaos/slow_link.cpp chaos/tunnel.cpp)
target_link_libraries(manyworld_slow_link PUBLIC manyworld_process)

# A program that uses it has its getpeername replaced.
add_library(manyworld_translated_ports STATIC chaos/translated_ports.cpp)
target_include_directories(manyworld_translated_ports PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})

add_library(manyworld_gpu_tools STATIC gpu/memory_gauge.cpp gpu/placement.cpp)
target_include_directories(manyworld_gpu_tools PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(manyworld_gpu_tools PUBLIC manyworld::manyworld PRIVATE ${CMAKE_DL_LIBS})
