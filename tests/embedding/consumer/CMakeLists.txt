# A project that is not Manyworld's own, and uses it from an installation or from its source.

cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

function(describe_settings out)
  get_directory_property(options COMPILE_OPTIONS)
  set(${out} "${CMAKE_BUILD_TYPE}|${CMAKE_CXX_FLAGS}|${CMAKE_CXX_STANDARD}|${options}" PARENT_SCOPE)
endfunction()
describe_settings(before)

add_executable(app main.cpp)
include(${SAMPLE})

if(WAY STREQUAL find_package AND MANYWORLD_WITH_GLOO)
  find_package(manyworld 0.1 REQUIRED COMPONENTS gloo)
elseif(WAY STREQUAL find_package)
  find_package(manyworld 0.1 REQUIRED)
endif()

add_executable(pool pool.cpp)
target_link_libraries(pool PRIVATE manyworld::serving)

# The rest checks that Manyworld was a good guest.
foreach(target multi_world manyworld_bench manyworld_process)
  if(TARGET ${target})
    message(FATAL_ERROR "Manyworld added its own ${target} to this project")
  endif()
endforeach()
describe_settings(after)
if(NOT after STREQUAL before)
  message(FATAL_ERROR "Manyworld changed this project's settings from ${before} to ${after}")
endif()
foreach(property INTERFACE_COMPILE_OPTIONS INTERFACE_COMPILE_DEFINITIONS INTERFACE_LINK_OPTIONS)
  get_target_property(value manyworld::manyworld ${property})
  if(value)
    message(FATAL_ERROR "Manyworld passes on ${property}: ${value}")
  endif()
endforeach()
