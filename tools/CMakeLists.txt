# Machinery that the demos, the benchmark and the tests share.

add_library(manyworld_process STATIC process/child.cpp process/interrupts.cpp)
target_include_directories(manyworld_process PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(manyworld_process PUBLIC Threads::Threads)

add_library(manyworld_chaos STATIC
  chaos/ledger.cpp chaos/payload.cpp chaos/report.cpp chaos/schedule.cpp)
target_include_directories(manyworld_chaos PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(manyworld_chaos PUBLIC manyworld::manyworld)

add_library(manyworld_gpu_tools STATIC gpu/memory_gauge.cpp gpu/placement.cpp)
target_include_directories(manyworld_gpu_tools PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(manyworld_gpu_tools PUBLIC manyworld::manyworld PRIVATE ${CMAKE_DL_LIBS})
