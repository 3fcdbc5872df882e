# Replica pools and pipelines, on the public API alone.

add_library(manyworld_serving STATIC closing.cpp copies.cpp dispatcher.cpp leader.cpp trailer.cpp
            options.cpp pool.cpp replica.cpp server.cpp unread_errors.cpp)
add_library(manyworld::serving ALIAS manyworld_serving)
target_link_libraries(manyworld_serving PUBLIC manyworld::manyworld)
set_target_properties(manyworld_serving PROPERTIES EXPORT_NAME serving POSITION_INDEPENDENT_CODE ON)

install(TARGETS manyworld_serving EXPORT manyworldTargets
        ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT manyworld_development)
