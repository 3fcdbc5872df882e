# Replica pools and pipelines, on the library's installed headers alone.

file(GLOB_RECURSE serving_sources CONFIGURE_DEPENDS *.cpp)
add_library(manyworld_serving STATIC ${serving_sources})
add_library(manyworld::serving ALIAS manyworld_serving)
target_include_directories(manyworld_serving PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
# JSON is all headers, so the installed package does not ask for it.
target_link_libraries(manyworld_serving
  PUBLIC manyworld::manyworld PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
set_target_properties(manyworld_serving PROPERTIES EXPORT_NAME serving POSITION_INDEPENDENT_CODE ON)

install(TARGETS manyworld_serving EXPORT manyworldTargets
        ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT manyworld_development)
