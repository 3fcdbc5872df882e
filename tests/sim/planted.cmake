# Faults that are planted in copies of the real cores, to show that the simulation catches them.

add_custom_target(planted_faults)

# Builds the simulator with `wrong` in place of `right` in a copy of `source`. Its test passes if
# some seed then breaks `promise`.
function(manyworld_plant name promise source right wrong)
  set(path ${PROJECT_SOURCE_DIR}/${source})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} original)
  string(REPLACE "${right}" "${wrong}" changed "${original}")
  if(changed STREQUAL original)
    message(WARNING "Planted.${name} will fail, since ${source} no longer has: ${right}")
  endif()
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/planted/${name}.cpp)
  file(GENERATE OUTPUT ${copy} CONTENT "${changed}")

  manyworld_add_simulator(planted_${name} ${copy})
  target_compile_options(planted_${name} PRIVATE -O0 -w)
  # The real core may share an object file with others. The copy comes first, and so it wins.
  target_link_options(planted_${name} PRIVATE LINKER:--allow-multiple-definition)
  add_dependencies(planted_faults planted_${name})
  add_test(NAME Planted.${name} COMMAND planted_${name} --count 20000)
  set_tests_properties(Planted.${name} PROPERTIES
    TIMEOUT 300 PASS_REGULAR_EXPRESSION "Seed [0-9]+ breaks \"${promise}\"")
endfunction()

manyworld_plant(no_fencing_of_old_sessions "no loss goes unseen" worlds/membership/membership_view.cpp
  "target.connected && target.met != entry.incarnation" "false")
manyworld_plant(no_redial_of_a_host_that_left "healing is automatic" worlds/membership/membership_view.cpp
  "said_goodbye && rank != 0 && target.met == target.listed" "said_goodbye")
manyworld_plant(rival_pushes_out_incumbent "survivors carry on" worlds/membership/directory.cpp
  "holder == 0 || holder == incarnation" "true")
manyworld_plant(watchdog_counts_its_own_pause "survivors carry on" watchdog/liveness.cpp
  "heard(std::min(now, later(heard_, pause)));" "")
manyworld_plant(delivery_past_a_gap "never wrong data" worlds/protocol/matcher.cpp
  "arrival.sequence < gap->second" "arrival.whole")
manyworld_plant(leftovers_outside_the_window "bounded memory" worlds/protocol/matcher.cpp
  "owed(leftovers)" "owed(0)")
manyworld_plant(want_is_never_reconsidered "every operation ends" worlds/protocol/send_queue.cpp
  "want.dry = want.dry && !takes(want.tag, tag);" ";")
manyworld_plant(entry_of_an_old_epoch_counts "(never wrong data|every operation ends)" src/collective/gate.cpp
  "received.position == position()" "received.position.epoch != 0 && received.position.number == finished_")
