# The manual's C++ samples. Its CMake samples are built by tests/embedding/, and the rest are checked
# by python/tests/test_manual.py.

# They are about the samples, and other suites run the library under the sanitizers.
if(MANYWORLD_SANITIZE)
  return()
endif()

find_package(spdlog REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/Torch.cmake)

add_library(manyworld_sample_dependencies INTERFACE)
target_include_directories(manyworld_sample_dependencies INTERFACE ${MANYWORLD_ASIO_INCLUDE_DIR})
target_link_libraries(manyworld_sample_dependencies INTERFACE
  spdlog::spdlog $<TARGET_NAME_IF_EXISTS:manyworld_libtorch>)

set(folders $<TARGET_PROPERTY:manyworld_sample_dependencies,INTERFACE_INCLUDE_DIRECTORIES>)
set(definitions $<TARGET_PROPERTY:manyworld_sample_dependencies,INTERFACE_COMPILE_DEFINITIONS>)
add_test(NAME Manual.cpp_samples
         COMMAND ${CMAKE_COMMAND} -DSOURCE_DIR=${PROJECT_SOURCE_DIR}
                 -DUNIT=${CMAKE_CURRENT_BINARY_DIR}/samples.cpp -DCOMPILER=${CMAKE_CXX_COMPILER}
                 -DFOLDERS=${folders} -DDEFINITIONS=${definitions}
                 -DWITH_TORCH=$<TARGET_EXISTS:manyworld_libtorch>
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
set_tests_properties(Manual.cpp_samples PROPERTIES TIMEOUT 300)

# The regroup loop is also run, as the page prints it.
include(${CMAKE_CURRENT_SOURCE_DIR}/samples.cmake)
set(page ${PROJECT_SOURCE_DIR}/docs/collectives.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
read_samples(${PROJECT_SOURCE_DIR} cpp)
set(loop "")
foreach(name IN LISTS samples)
  if("${${name}_page}" STREQUAL page AND "${${name}_code}" MATCHES "world.regroup")
    set(loop "${${name}_code}")
  endif()
endforeach()
if(loop STREQUAL "")
  message(FATAL_ERROR "${page} has no sample that calls regroup")
endif()
file(CONFIGURE OUTPUT regroup_loop.inc CONTENT "@loop@" @ONLY)

add_executable(manyworld_regroup_rank regroup_rank.cpp)
target_include_directories(manyworld_regroup_rank PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(manyworld_regroup_rank PRIVATE manyworld::manyworld)
set_target_properties(manyworld_regroup_rank PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

manyworld_add_test(NAME manyworld_regroup_test SOURCES regroup_test.cpp
  LIBRARIES manyworld_test_support manyworld_process)
add_dependencies(manyworld_regroup_test manyworld_regroup_rank)
target_compile_definitions(manyworld_regroup_test PRIVATE
  MANYWORLD_REGROUP_RANK="$<TARGET_FILE:manyworld_regroup_rank>")
