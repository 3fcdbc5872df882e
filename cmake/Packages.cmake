# Finds the system packages that the build needs, and names all that are missing in one message.

set(missing "")

find_path(MANYWORLD_ASIO_INCLUDE_DIR asio/io_context.hpp)
if(NOT MANYWORLD_ASIO_INCLUDE_DIR)
  list(APPEND missing libasio-dev)
endif()
find_package(spdlog QUIET)
if(NOT spdlog_FOUND)
  list(APPEND missing libspdlog-dev)
endif()
find_package(OpenSSL QUIET COMPONENTS SSL)
if(NOT OpenSSL_FOUND)
  list(APPEND missing libssl-dev)
endif()
find_path(MANYWORLD_BOOST_INCLUDE_DIR boost/beast/http/parser.hpp)
if(NOT MANYWORLD_BOOST_INCLUDE_DIR)
  list(APPEND missing libboost-dev)
endif()
find_package(nlohmann_json QUIET)
if(NOT nlohmann_json_FOUND)
  list(APPEND missing nlohmann-json3-dev)
endif()

if(MANYWORLD_BUILD_COMMAND)
  find_package(CLI11 QUIET)
  if(NOT CLI11_FOUND)
    list(APPEND missing libcli11-dev)
  endif()
endif()

if(MANYWORLD_BUILD_PYTHON)
  find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module
               ${SKBUILD_SABI_COMPONENT})
  if(NOT Python_FOUND)
    list(APPEND missing python3-dev)
  endif()
endif()

if(missing)
  if(MANYWORLD_WITH_GLOO AND NOT TARGET manyworld_gloo_library)
    list(APPEND missing libgloo-dev)
  endif()
  list(JOIN missing " " missing)
  message(FATAL_ERROR "Manyworld needs system packages that were not found. On Debian or Ubuntu:\n"
                      "  sudo apt-get install ${missing}\n"
                      "Elsewhere install their equivalents, or add their prefix to CMAKE_PREFIX_PATH.")
endif()
