# Compiles every C++ sample of the manual, in one translation unit. Errors name the page and line.

cmake_minimum_required(VERSION 3.22)
include(${CMAKE_CURRENT_LIST_DIR}/samples.cmake)

read_samples(${SOURCE_DIR} cpp)
set(plain "")
set(opt_in "")
foreach(name IN LISTS samples)
  set(code "${${name}_code}")
  if(code MATCHES "<manyworld/torch.hpp>" AND NOT WITH_TORCH)
    message(STATUS "Left out for want of libtorch: ${${name}_page}:${${name}_line}")
    continue()
  endif()
  string(REGEX MATCHALL "#include <[^>]*>" includes "${code}")
  string(REGEX REPLACE "#include <[^>]*>" "" code "${code}")
  list(JOIN includes "\n" includes)
  set(place "#line ${${name}_line} \"${${name}_page}\"\n")
  string(PREPEND code "${place}")

  # A sample that declares the alias is a whole file. Any other is the body of a function.
  if(code MATCHES "namespace mw = ")
    set(unit "namespace ${name} {\n${code}}")
  elseif(code MATCHES "co_await")
    set(unit "namespace context { asio::awaitable<void> ${name}() {\n${code}} }")
  else()
    set(unit "namespace context { void ${name}() {\n${code}} }")
  endif()

  # Those that include nothing come first, so that they cannot lean on another's header.
  if(includes)
    string(APPEND opt_in "${place}${includes}\n${unit}\n")
  else()
    string(APPEND plain "${unit}\n")
  endif()
endforeach()

# After the system's, since libtorch carries an fmt that does not fit the system's spdlog.
list(TRANSFORM FOLDERS PREPEND -idirafter)
list(TRANSFORM DEFINITIONS PREPEND -D)
file(WRITE ${UNIT} "#include \"${CMAKE_CURRENT_LIST_DIR}/context.hpp\"\n${plain}${opt_in}")
execute_process(COMMAND ${COMPILER} -std=c++20 -fsyntax-only -Wall -Wextra -Wpedantic -Werror
                        -Wno-unused-variable -I${SOURCE_DIR}/include ${FOLDERS} ${DEFINITIONS} ${UNIT}
                COMMAND_ERROR_IS_FATAL ANY)
