# The short examples. They use the installed headers alone, so that they can be copied.

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.22)
  project(manyworld_basics LANGUAGES CXX)
  find_package(manyworld REQUIRED)
endif()

add_library(manyworld_basics STATIC launch.cpp)
target_link_libraries(manyworld_basics PUBLIC manyworld::manyworld)

foreach(example IN ITEMS send_recv smoke collectives collectives_multi_world survivors)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE manyworld_basics)
endforeach()
