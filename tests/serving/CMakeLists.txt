# Pools and pipelines: the dispatcher alone, replicas on threads, and replicas as processes.

manyworld_add_test(NAME manyworld_serving_test
  SOURCES batch_test.cpp conversation_test.cpp generation_test.cpp routing_test.cpp
          buffers_test.cpp closing_test.cpp dispatcher_test.cpp health_test.cpp pool_test.cpp
  LIBRARIES manyworld_test_support manyworld::serving)
target_include_directories(manyworld_serving_test PRIVATE ${PROJECT_SOURCE_DIR}/serving)

add_executable(manyworld_group_rank group_rank_main.cpp)
target_link_libraries(manyworld_group_rank PRIVATE manyworld::serving)
manyworld_add_test(NAME manyworld_group_test
  SOURCES group_test.cpp LIBRARIES manyworld_test_support manyworld_process manyworld::serving)
add_dependencies(manyworld_group_test manyworld_group_rank)
target_compile_definitions(manyworld_group_test PRIVATE
  GROUP_RANK_PROGRAM="$<TARGET_FILE:manyworld_group_rank>")

find_package(CLI11 REQUIRED)
string(COMPARE NOTEQUAL "${MANYWORLD_SANITIZE}" "" sanitized)

# It has one thread.
if(NOT MANYWORLD_SANITIZE MATCHES thread)
  file(GLOB simulation_sources CONFIGURE_DEPENDS simulation/*.cpp)
  add_executable(manyworld_serving_sim ${simulation_sources})
  target_link_libraries(manyworld_serving_sim PRIVATE manyworld::serving CLI11::CLI11)
  target_include_directories(manyworld_serving_sim PRIVATE
    ${PROJECT_SOURCE_DIR}/serving ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(manyworld_serving_sim PRIVATE -O1)
  add_test(NAME ServingSimulation.KeepsEveryPromise
           COMMAND manyworld_serving_sim --count $<IF:${sanitized},500,5000>)
  set_tests_properties(ServingSimulation.KeepsEveryPromise PROPERTIES TIMEOUT 300)
endif()

add_executable(manyworld_serving_chaos chaos_main.cpp)
target_link_libraries(manyworld_serving_chaos PRIVATE
  manyworld::serving manyworld_gpu_tools manyworld_process CLI11::CLI11)
target_compile_options(manyworld_serving_chaos PRIVATE -O0)

function(add_serving_run name)
  add_test(NAME ${name} COMMAND manyworld_serving_chaos ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

add_serving_run(ServingChaos.KillsAndFreezes --requests 3000 --kills 10 --freezes 2)
add_serving_run(ServingChaos.OverTcp --requests 1500 --kills 6 --freezes 0 --backend tcp)
add_serving_run(ServingChaos.RollingReplacement --requests 3000 --roll)

file(GLOB stateful_sources CONFIGURE_DEPENDS stateful/*.cpp)
add_executable(manyworld_stateful_chaos ${stateful_sources})
target_link_libraries(manyworld_stateful_chaos PRIVATE
  manyworld::serving manyworld_process CLI11::CLI11)
target_include_directories(manyworld_stateful_chaos PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(manyworld_stateful_chaos PRIVATE
  MANYWORLD_SANITIZED=${sanitized})
target_compile_options(manyworld_stateful_chaos PRIVATE -O0)

function(add_stateful_run name)
  add_test(NAME StatefulChaos.${name} COMMAND manyworld_stateful_chaos ${ARGN})
  set_tests_properties(StatefulChaos.${name} PROPERTIES TIMEOUT 300)
endfunction()

add_stateful_run(KillsFreezesAndDrains --conversations 400 --streams 400 --faults 12)
add_stateful_run(RollingUpgrade --scenario upgrade --conversations 300 --streams 300)
add_stateful_run(RollingLeaders --scenario leaders --conversations 300 --streams 300)

if(MANYWORLD_HAS_CUDA)
  target_sources(manyworld_serving_test PRIVATE gpu_test.cpp ../gpu/driver.cpp)
  target_link_libraries(manyworld_serving_test PRIVATE manyworld_cuda_headers)

  add_dependencies(manyworld_serving_chaos manyworld_double_nccl)
  add_serving_run(ServingChaos.OnTheGpuDouble --requests 300 --kills 4 --freezes 1 --gpu)
  set_tests_properties(ServingChaos.OnTheGpuDouble PROPERTIES
    ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:manyworld_double_cuda>)
endif()

if(TARGET torch_pipeline)
  add_test(NAME ServingExample.Libtorch COMMAND torch_pipeline)
  set_tests_properties(ServingExample.Libtorch PROPERTIES TIMEOUT 300
    PASS_REGULAR_EXPRESSION "\n0 requests ran twice.*all 700 results equal")
endif()

manyworld_add_test(NAME manyworld_serving_http_test
  SOURCES http_endpoint_test.cpp http_test.cpp metrics_test.cpp
  LIBRARIES manyworld_test_support manyworld::serving)
target_include_directories(manyworld_serving_http_test PRIVATE ${PROJECT_SOURCE_DIR}/serving)
target_compile_definitions(manyworld_serving_http_test PRIVATE
  MANYWORLD_METRICS_MANUAL="${PROJECT_SOURCE_DIR}/docs/metrics.md")
