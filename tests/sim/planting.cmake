# Plants faults in copies of the library's sources. The caller sets `planted_program` to the target
# that gets the copies, and `planted_sources` to those that it needs even without a fault.

# Puts `wrong` in place of `right` in the copy of `source`. In `wrong`, PLANTED is true if this fault
# is turned on. Its test passes if the simulator's output then matches `finding`. Further arguments
# go to the simulator.
function(manyworld_plant name finding source right wrong)
  if(NOT DEFINED text_of_${source})
    file(READ ${PROJECT_SOURCE_DIR}/${source} text_of_${source})
  endif()
  string(REPLACE PLANTED "sim::is_planted(\"${name}\")" wrong "${wrong}")
  string(REPLACE "${right}" "${wrong}" changed "${text_of_${source}}")
  if(changed STREQUAL text_of_${source})
    message(WARNING "Planted.${name} will fail, since ${source} no longer has: ${right}")
  endif()
  set(text_of_${source} "${changed}" PARENT_SCOPE)
  set(planted_sources ${planted_sources} ${source} PARENT_SCOPE)

  add_test(NAME Planted.${name} COMMAND ${planted_program} --count 20000 ${ARGN})
  set_tests_properties(Planted.${name} PROPERTIES
    TIMEOUT 300 ENVIRONMENT MANYWORLD_PLANTED_FAULT=${name} PASS_REGULAR_EXPRESSION "${finding}")
endfunction()

# Writes the copies, and lists them in `copies`.
function(manyworld_write_planted_copies)
  list(REMOVE_DUPLICATES planted_sources)
  set(copies "")
  foreach(source IN LISTS planted_sources)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${source})
    if(NOT DEFINED text_of_${source})
      file(READ ${PROJECT_SOURCE_DIR}/${source} text_of_${source})
    endif()
    set(copy ${CMAKE_CURRENT_BINARY_DIR}/planted/${source})
    file(GENERATE OUTPUT ${copy} CONTENT "${text_of_${source}}")
    list(APPEND copies ${copy})
    string(REGEX MATCH "^[a-z]+" folder ${source})
    set_source_files_properties(${copy} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
  set(copies ${copies} PARENT_SCOPE)
endfunction()
