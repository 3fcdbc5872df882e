# Defines how a test executable is made, and adds the suites.

find_package(GTest REQUIRED)
include(GoogleTest)

# ctest reads this script before it runs anything, so the options reach every test and every
# process that a test starts.
if(MANYWORLD_SANITIZE)
  configure_file(sanitizer_options.cmake.in sanitizer_options.cmake @ONLY)
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES
               ${CMAKE_CURRENT_BINARY_DIR}/sanitizer_options.cmake)
endif()

# manyworld_add_test(NAME name SOURCES file... [LIBRARIES target...] [TIMEOUT seconds]
#                    [PROPERTIES name value ...])
#
# Builds a GoogleTest executable in the calling folder's build directory, and makes each of its
# cases a ctest test. TIMEOUT only catches hangs; it is tripled under a sanitizer.
function(manyworld_add_test)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "NAME;TIMEOUT" "SOURCES;LIBRARIES;PROPERTIES")
  if(NOT arg_TIMEOUT)
    set(arg_TIMEOUT 120)
  endif()
  if(MANYWORLD_SANITIZE)
    math(EXPR arg_TIMEOUT "${arg_TIMEOUT} * 3")
  endif()

  add_executable(${arg_NAME} ${arg_SOURCES})
  target_link_libraries(${arg_NAME} PRIVATE ${arg_LIBRARIES} GTest::gtest_main)
  set_target_properties(${arg_NAME} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  gtest_discover_tests(${arg_NAME}
    DISCOVERY_MODE PRE_TEST
    DISCOVERY_TIMEOUT 60
    NO_PRETTY_VALUES
    PROPERTIES TIMEOUT ${arg_TIMEOUT} ${arg_PROPERTIES})
endfunction()

# Runs some cases of a test program on the machine's own GPUs, and is skipped if there are none.
function(manyworld_add_real_gpu_test name program filter)
  add_test(NAME RealGpu.${name} COMMAND ${program} --gtest_filter=${filter})
  set_tests_properties(RealGpu.${name} PROPERTIES
    LABELS real-gpu ENVIRONMENT MANYWORLD_TEST_GPU=real SKIP_RETURN_CODE 77 RESOURCE_LOCK gpu
    TIMEOUT 1200)
endfunction()

add_subdirectory(support)
file(GLOB suites CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
list(REMOVE_ITEM suites support/CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
