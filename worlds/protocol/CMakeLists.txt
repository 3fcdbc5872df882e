# The pure protocol of a session. It can include only the headers that are listed here, and those of
# the standard library that have no lock, thread or socket. tests/scripts/ checks what it links to.

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(manyworld_protocol OBJECT ${sources})
manyworld_expose_headers(manyworld_protocol PUBLIC protocol worlds/protocol)
manyworld_hide_symbols(manyworld_protocol)
target_compile_options(manyworld_protocol PRIVATE -fno-semantic-interposition -fno-plt)

set(visible ${CMAKE_CURRENT_BINARY_DIR}/visible)
file(MAKE_DIRECTORY ${visible}/core ${visible}/link)
foreach(header
        core/layout core/list core/loan core/recycling core/text core/time_point
        link/byte_stream link/description link/frame link/message_size link/plain_frame
        link/spec_list link/wire)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${header}.hpp ${visible}/${header}.hpp SYMBOLIC)
endforeach()
foreach(header
        barrier condition_variable future latch mutex semaphore shared_mutex stop_token thread
        asio.hpp netinet/in.h poll.h sys/epoll.h sys/socket.h sys/timerfd.h)
  file(CONFIGURE OUTPUT ${visible}/${header}
       CONTENT "#error worlds/protocol/ is pure, and must not include ${header}\n")
endforeach()
target_include_directories(manyworld_protocol PRIVATE ${visible})
