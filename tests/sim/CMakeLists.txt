# The deterministic simulation. docs/simulation.md describes it.

# It has one thread.
if(MANYWORLD_SANITIZE MATCHES thread)
  return()
endif()

# The library's own object files, and the GPU layer once more, without CUDA behind it.
file(GLOB gpu_layer CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/gpu/*.cpp)
add_library(manyworld_sim_gpu OBJECT ${gpu_layer})
target_link_libraries(manyworld_sim_gpu PRIVATE manyworld_gpu)
add_library(manyworld_sim_library STATIC $<TARGET_OBJECTS:manyworld_sim_gpu>)
target_link_libraries(manyworld_sim_library PUBLIC ${MANYWORLD_LAYERS})

file(GLOB sim_sources CONFIGURE_DEPENDS *.cpp)
add_library(manyworld_sim_objects OBJECT ${sim_sources})
target_link_libraries(manyworld_sim_objects PUBLIC manyworld_sim_library)
set_target_properties(manyworld_sim_objects PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(manyworld_sim_objects PRIVATE $<$<CONFIG:Release>:-O2>)

# Where the simulator and the library both define a function, the simulator's comes first and wins.
function(manyworld_add_simulator name)
  add_executable(${name} ${ARGN} $<TARGET_OBJECTS:manyworld_sim_gpu>)
  target_link_libraries(${name} PRIVATE manyworld_sim_objects)
  set(wrapped _ZNSt6chrono3_V212steady_clock3nowEv clock_gettime clock_getres nanosleep
              pthread_mutex_lock pthread_mutex_unlock)
  list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
  target_link_options(${name} PRIVATE LINKER:--allow-multiple-definition ${wrapped})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

manyworld_add_simulator(manyworld_sim)

if(MANYWORLD_SANITIZE)
  set(schedules 2000)
else()
  set(schedules 20000)
endif()

include(planting.cmake)
add_subdirectory(shrink)
include(planted.cmake)

add_test(NAME Simulation.KeepsEveryPromise COMMAND manyworld_sim --count ${schedules})
add_test(NAME Simulation.ASeedAlwaysPlaysTheSame
         COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/replay.sh $<TARGET_FILE:manyworld_sim>)
set_tests_properties(Simulation.KeepsEveryPromise Simulation.ASeedAlwaysPlaysTheSame
                     PROPERTIES TIMEOUT 300)
