# The soak: real processes under random faults, under load or over a slow link, with every message checked.

add_executable(manyworld_soak cluster.cpp main.cpp process.cpp)
target_link_libraries(manyworld_soak PRIVATE manyworld_chaos manyworld_slow_link manyworld_test_support)

add_test(NAME Soak.Short COMMAND manyworld_soak faults --faults 36 --seed 1)
add_test(NAME Soak.UnderLoad
         COMMAND manyworld_soak load --duration 1 --busy 1 --bytes 4MiB --timeout 60)
add_test(NAME Soak.OverASlowLink
         COMMAND manyworld_soak link --duration 2.5 --faults 0 --seed 1 --backends tls
                 --mbit 100 --round-trip 10ms --bytes 256KiB)
set_tests_properties(Soak.Short Soak.UnderLoad Soak.OverASlowLink PROPERTIES TIMEOUT 600)
set_tests_properties(Soak.OverASlowLink PROPERTIES SKIP_RETURN_CODE 77)

# Each check must be able to fail.
foreach(case "corrupt;corrupt, repeated or out of order" "crash;exited with status 3"
             "hang;no progress within" "leak;descriptors grew")
  list(GET case 0 sabotage)
  list(GET case 1 complaint)
  add_test(NAME Soak.Catches.${sabotage}
           COMMAND manyworld_soak faults --faults 4 --seed 1 --backends tcp --sabotage ${sabotage})
  set_tests_properties(Soak.Catches.${sabotage} PROPERTIES
    PASS_REGULAR_EXPRESSION "FAILED: [^\n]*${complaint}" TIMEOUT 300)
endforeach()
