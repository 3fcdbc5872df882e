# Faults that are planted in copies of the library's sources, to show that the simulation finds them.
#
# All go into one program, so that the copies are compiled once. MANYWORLD_PLANTED_FAULT names the
# one that is turned on.

# The protocol's files are compiled together and inline each other, so all of them are copied.
file(GLOB planted_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     ${PROJECT_SOURCE_DIR}/worlds/protocol/*.cpp)
set(planted_program manyworld_sim_planted)

if(MANYWORLD_SANITIZE MATCHES address)
  # A plain build reuses the freed message, and goes on as if nothing had happened.
  manyworld_plant(matching_in_the_middle_of_delivery "heap-use-after-free" worlds/protocol/receiver.cpp
    "if (request.returns_message) requeue(std::exchange(request.message, {}), request.provenance);"
    "if (request.returns_message) requeue(std::exchange(request.message, {}), request.provenance);
     if (PLANTED && request.returns_message) revisit();"
    --seed 7980)  # The first that finds it, which is a minute away from seed 1.
elseif(MANYWORLD_SANITIZE)
  return()
else()
  manyworld_plant(work_destroyed_under_the_lock "breaks \"every operation ends\": a thread deadlocks"
    worlds/runtime/slot.cpp
    "if (op.session->post(op, lock)) make_progress(op.session.get(), lock);"
    "Work<void> under_the_lock = PLANTED ? std::move(work) : Work<void>();
     if (op.session->post(op, lock)) make_progress(op.session.get(), lock);
     if (PLANTED) work = std::move(under_the_lock);")
  manyworld_plant(withdrawn_offer_fails_with_the_loss "breaks \"never wrong data\": there is a gap"
    worlds/protocol/sender.cpp
    "if (send.withdrawing) {" "if (send.withdrawing && !PLANTED) {")
  manyworld_plant(no_fencing_of_old_sessions "breaks \"no loss goes unseen\""
    worlds/membership/membership_view.cpp
    "target.connected && target.met != entry.incarnation"
    "!PLANTED && target.connected && target.met != entry.incarnation")
  manyworld_plant(no_redial_of_a_host_that_left "breaks \"healing is automatic\""
    worlds/membership/membership_view.cpp
    "said_goodbye && rank != 0 && target.met == target.listed"
    "said_goodbye && (PLANTED || (rank != 0 && target.met == target.listed))")
  manyworld_plant(rival_pushes_out_incumbent "breaks \"survivors carry on\""
    worlds/membership/directory.cpp
    "holder == 0 || holder == incarnation" "PLANTED || holder == 0 || holder == incarnation")
  manyworld_plant(watchdog_counts_its_own_pause "breaks \"survivors carry on\"" watchdog/liveness.cpp
    "heard(std::min(now, later(heard_, pause)));"
    "if (!PLANTED) heard(std::min(now, later(heard_, pause)));")
  manyworld_plant(delivery_past_a_gap "breaks \"never wrong data\"" worlds/protocol/matcher.cpp
    "if (!is_cut_off(arrival.tag, arrival.sequence)) return;"
    "if (!is_cut_off(arrival.tag, arrival.sequence)) return;
     if (PLANTED && arrival.whole && arrival.receive == nullptr) return;")
  manyworld_plant(leftovers_outside_the_window "breaks \"bounded memory\"" worlds/protocol/matcher.cpp
    "owed(leftovers)" "owed(PLANTED ? 0 : leftovers)")
  manyworld_plant(want_is_never_reconsidered "breaks \"every operation ends\""
    worlds/protocol/send_queue.cpp
    "if (wants_.empty()) return;" "if (wants_.empty() || PLANTED) return;")
  manyworld_plant(entry_of_an_old_epoch_counts "breaks \"(never wrong data|every operation ends)\""
    src/collective/gate.cpp
    "received.position == position()"
    "(PLANTED ? received.position.epoch != 0 && received.position.number == finished_
              : received.position == position())")
endif()

manyworld_write_planted_copies()
manyworld_add_simulator(manyworld_sim_planted ${copies})
set_target_properties(manyworld_sim_planted PROPERTIES UNITY_BUILD_MODE GROUP)
target_compile_options(manyworld_sim_planted PRIVATE
  -Og -w -include ${CMAKE_CURRENT_SOURCE_DIR}/planted_switch.hpp)

add_test(NAME Planted.NoneIsOnByDefault COMMAND manyworld_sim_planted --count 300)
