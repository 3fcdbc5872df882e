# The deterministic simulation of the pure cores. docs/simulation.md describes it.

# It has one thread.
if(MANYWORLD_SANITIZE MATCHES thread)
  return()
endif()

# This archive also holds the library's own object files, which is where the cores come from.
add_library(manyworld_simulation STATIC
  collectives.cpp faults.cpp network.cpp node.cpp program.cpp referee.cpp schedule.cpp session.cpp
  slot.cpp stage.cpp)
target_link_libraries(manyworld_simulation PUBLIC ${MANYWORLD_LAYERS})
set_target_properties(manyworld_simulation PROPERTIES UNITY_BUILD ${MANYWORLD_UNITY})

add_library(manyworld_sim_main OBJECT main.cpp)
target_link_libraries(manyworld_sim_main PUBLIC manyworld_simulation)

function(manyworld_add_simulator name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE manyworld_sim_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

manyworld_add_simulator(manyworld_sim)

if(MANYWORLD_SANITIZE)
  set(schedules 3000)
else()
  set(schedules 20000)
  include(planted.cmake)
endif()

add_test(NAME Simulation.KeepsEveryPromise COMMAND manyworld_sim --count ${schedules})
add_test(NAME Simulation.ASeedAlwaysPlaysTheSame
         COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/replay.sh $<TARGET_FILE:manyworld_sim>)
set_tests_properties(Simulation.KeepsEveryPromise Simulation.ASeedAlwaysPlaysTheSame
                     PROPERTIES TIMEOUT 300)
