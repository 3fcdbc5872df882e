# Tests of the opt-in headers, built as a user would: with the program's own Asio and spdlog.

find_package(spdlog REQUIRED)

manyworld_add_test(NAME adaptor_tests
                   SOURCES spdlog_test.cpp
                   LIBRARIES manyworld::manyworld spdlog::spdlog Threads::Threads)

file(STRINGS ${MANYWORLD_ASIO_INCLUDE_DIR}/asio/version.hpp asio_version REGEX "define ASIO_VERSION ")
string(REGEX MATCH "[0-9]+" asio_version "${asio_version}")
if(asio_version LESS 102200)
  message(WARNING "manyworld/asio.hpp needs Asio 1.22 or newer, so its tests are left out")
  return()
endif()
target_sources(adaptor_tests PRIVATE asio_test.cpp)
target_include_directories(adaptor_tests SYSTEM PRIVATE ${MANYWORLD_ASIO_INCLUDE_DIR})

# Under a sanitizer GCC warns wrongly inside Asio's use_future.
if(MANYWORLD_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  target_compile_options(adaptor_tests PRIVATE -Wno-maybe-uninitialized)
endif()
