# The simulation of the agreement behind shrink, and the faults that it must find.

add_library(manyworld_shrink_sim_objects OBJECT checks.cpp cluster.cpp main.cpp schedule.cpp)
target_link_libraries(manyworld_shrink_sim_objects PUBLIC manyworld_sim_library)
set_target_properties(manyworld_shrink_sim_objects PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(manyworld_shrink_sim_objects PRIVATE $<$<CONFIG:Release>:-O2>)

# Where a planted copy and the library both define a function, the copy's comes first and wins.
function(manyworld_add_shrink_simulator name)
  add_executable(${name} ${ARGN} $<TARGET_OBJECTS:manyworld_shrink_sim_objects>)
  target_link_libraries(${name} PRIVATE manyworld_sim_library)
  target_link_options(${name} PRIVATE LINKER:--allow-multiple-definition)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/..)
endfunction()

manyworld_add_shrink_simulator(manyworld_shrink_sim)
add_test(NAME Simulation.ShrinkKeepsEveryPromise COMMAND manyworld_shrink_sim --count ${schedules})
set_tests_properties(Simulation.ShrinkKeepsEveryPromise PROPERTIES TIMEOUT 300)
# A rank hears of an epoch only in the middle of its shrink. Few seeds get there.
add_test(NAME Simulation.ShrinkCountsTheRanksOfAMissedEpoch COMMAND manyworld_shrink_sim --seed 266944)

if(MANYWORLD_SANITIZE)
  return()
endif()

set(planted_program manyworld_shrink_sim_planted)
set(planted_sources "")
set(agreement worlds/shrink/agreement.cpp)

manyworld_plant(shrink_with_half "breaks \"one group at a time\"" ${agreement}
  "own_.proposal.count() < terms_.min_size"
  "own_.proposal.count() + (PLANTED ? 1 : 0) < terms_.min_size")
manyworld_plant(shrunk_world_outlives_a_regroup "the original and a shrunk world both go on" ${agreement}
  "joined_.reset();\n  withdraw();" "if (!PLANTED) joined_.reset();\n  withdraw();")
manyworld_plant(restarted_host_is_believed "breaks \"a restarted rank counts only after a regroup\""
  ${agreement}
  "if (&lineup == latest) return false;"
  "if (&lineup == latest) return false;
   if (PLANTED && lineup.round == 0) return latest != nullptr && latest->round == 0 && rank_ != 0 &&
                                            rank == 0 && *latest != lineup;")
manyworld_plant(replaced_process_still_counts "breaks \"one group at a time\"" ${agreement}
  "met.replaced.push_back(before);" "if (!PLANTED) met.replaced.push_back(before);")
manyworld_plant(settled_world_is_not_adopted "breaks \"(every survivor gets|survivors finish)"
  ${agreement}
  "if (!candidate_ || *candidate_ != *own_.latest) return false;"
  "if (PLANTED || !candidate_ || *candidate_ != *own_.latest) return false;")
manyworld_plant(dropped_rank_is_believed "breaks \"(every survivor gets|survivors finish)"
  ${agreement}
  "return !(dropped && " "return PLANTED || !(dropped && ")
manyworld_plant(higher_round_is_ignored "breaks \"survivors finish\"" ${agreement}
  "note->round > own_.round" "!PLANTED && note->round > own_.round")
manyworld_plant(two_rosters_share_a_name "breaks \"no sum mixes two rosters\""
  worlds/shrink/shrink_note.cpp
  "std::uint64_t digest = round;" "std::uint64_t digest = round;\n  if (PLANTED) return digest;")

manyworld_write_planted_copies()
manyworld_add_shrink_simulator(manyworld_shrink_sim_planted ${copies})
target_compile_options(manyworld_shrink_sim_planted PRIVATE
  -O1 -w -include ${CMAKE_CURRENT_SOURCE_DIR}/../planted_switch.hpp)
