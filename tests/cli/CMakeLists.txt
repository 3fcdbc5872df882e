# The manyworld command, run as a user would, and the timeline under it.

if(NOT MANYWORLD_BUILD_EXAMPLES)
  return()
endif()

find_package(nlohmann_json REQUIRED)

add_executable(manyworld_idler idler.cpp)
target_link_libraries(manyworld_idler PRIVATE manyworld::manyworld)
add_executable(manyworld_pool_member pool_member.cpp)
target_link_libraries(manyworld_pool_member PRIVATE manyworld::serving)
set_target_properties(manyworld_idler manyworld_pool_member PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

manyworld_add_test(NAME manyworld_command_test
  SOURCES command_test.cpp timeline_test.cpp
  LIBRARIES manyworld_test_demo manyworld_chaos manyworld::serving nlohmann_json::nlohmann_json)
add_dependencies(manyworld_command_test manyworld_command manyworld_idler manyworld_pool_member)
target_compile_definitions(manyworld_command_test PRIVATE
  MANYWORLD_COMMAND="$<TARGET_FILE:manyworld_command>"
  MANYWORLD_IDLER="$<TARGET_FILE:manyworld_idler>"
  MANYWORLD_POOL_MEMBER="$<TARGET_FILE:manyworld_pool_member>")
