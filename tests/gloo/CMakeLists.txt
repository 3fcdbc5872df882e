# Strangers at the ports through which Gloo's pairs are connected.

if(NOT TARGET manyworld_gloo_library)
  return()
endif()

manyworld_add_test(NAME gloo_tests
  SOURCES
    meeting_test.cpp
    ports_test.cpp
    strangers.cpp
    ${PROJECT_SOURCE_DIR}/src/channel/gloo/adopted_pair.cpp
    ${PROJECT_SOURCE_DIR}/src/channel/gloo/meeting.cpp
  LIBRARIES manyworld_test_driven manyworld_gloo_library)
manyworld_expose_headers(gloo_tests PRIVATE channel src/channel)
manyworld_expose_headers(gloo_tests PRIVATE link src/link)
