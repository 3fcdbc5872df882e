# The manual's C++ samples. Its CMake samples are built by tests/embedding/, and the rest are checked
# by python/tests/test_manual.py.

# Nothing is run, so a sanitizer would find nothing.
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
