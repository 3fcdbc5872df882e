# Builds and runs a separate project that uses Manyworld, in each of the two ways.

# A sanitized library needs a sanitized program, and the consumer takes none of our flags.
if(MANYWORLD_SANITIZE)
  return()
endif()

set(backends auto)
if(TARGET manyworld_gloo)
  set(backends auto,gloo)
endif()

foreach(way find_package add_subdirectory)
  add_test(NAME Embedding.${way}
           COMMAND ${CMAKE_COMMAND} -DWAY=${way} -DBACKENDS=${backends}
                   -DSOURCE_DIR=${PROJECT_SOURCE_DIR} -DBINARY_DIR=${PROJECT_BINARY_DIR}
                   -DWORK_DIR=${CMAKE_CURRENT_BINARY_DIR}/${way} -DCONFIG=$<CONFIG>
                   -DGENERATOR=${CMAKE_GENERATOR} -DCOMPILER=${CMAKE_CXX_COMPILER}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
  set_tests_properties(Embedding.${way} PROPERTIES TIMEOUT 300 LABELS embedding)
endforeach()
