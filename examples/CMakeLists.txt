# The demos.

find_package(CLI11 REQUIRED)

add_library(manyworld_demo STATIC
  common/device.cpp common/launcher.cpp common/line_printer.cpp common/options.cpp
  common/sender.cpp)
target_include_directories(manyworld_demo PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(manyworld_demo PUBLIC manyworld::manyworld manyworld_gpu_tools manyworld_process
                                            manyworld_text
                                     PRIVATE CLI11::CLI11)

add_executable(single_world single_world.cpp)
target_link_libraries(single_world PRIVATE manyworld_demo)

add_executable(multi_world multi_world.cpp chaos_demo.cpp)
target_link_libraries(multi_world PRIVATE manyworld_demo manyworld_chaos)

add_subdirectory(basics)
add_subdirectory(serving)
