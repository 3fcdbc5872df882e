# manyworld_bench. A new case or system is one file here and one line in catalog.hpp.

find_package(CLI11 REQUIRED)

add_executable(manyworld_bench
  gpu_payload.cpp gpu_setup.cpp main.cpp pair.cpp report.cpp transfer.cpp
  cases/all_reduce.cpp cases/faults.cpp cases/gpu_faults.cpp cases/gpu_transfers.cpp
  cases/large_crash.cpp cases/latency.cpp cases/rate.cpp
  systems/manyworld.cpp)
target_include_directories(manyworld_bench PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(manyworld_bench
  PRIVATE manyworld::manyworld manyworld_gpu_tools manyworld_process CLI11::CLI11)
target_sources(manyworld_bench PRIVATE cases/serving.cpp)
target_link_libraries(manyworld_bench PRIVATE manyworld::serving)

# Nothing in main.cpp is timed, and optimising CLI11 would double the time to build it.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)

set(has_gloo FALSE)
if(TARGET manyworld_gloo)
  set(has_gloo TRUE)
  target_sources(manyworld_bench PRIVATE systems/gloo.cpp)
  target_compile_definitions(manyworld_bench PRIVATE MANYWORLD_BENCH_GLOO)
  target_link_libraries(manyworld_bench PRIVATE manyworld_gloo_library)
endif()

if(MANYWORLD_HAS_CUDA)
  target_sources(manyworld_bench PRIVATE systems/nccl.cpp)
  target_compile_definitions(manyworld_bench PRIVATE MANYWORLD_BENCH_NCCL)
  target_link_libraries(manyworld_bench PRIVATE manyworld_cuda_headers ${CMAKE_DL_LIBS})
endif()

if(MANYWORLD_BUILD_TESTS)
  enable_testing()
  add_test(NAME Benchmark.ReportsEveryCase
           COMMAND ${CMAKE_COMMAND} -DBENCH=$<TARGET_FILE:manyworld_bench> -DHAS_GLOO=${has_gloo}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/check_output.cmake)
  set_tests_properties(Benchmark.ReportsEveryCase PROPERTIES TIMEOUT 120 PROCESSORS 2)
  if(MANYWORLD_HAS_CUDA)
    add_test(NAME Benchmark.ReportsEveryGpuCase
             COMMAND ${CMAKE_COMMAND} -DBENCH=$<TARGET_FILE:manyworld_bench>
                     -DDOUBLE=$<TARGET_FILE_DIR:manyworld_double_cuda>
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/check_gpu_output.cmake)
    set_tests_properties(Benchmark.ReportsEveryGpuCase PROPERTIES TIMEOUT 120 PROCESSORS 2)
  endif()
endif()
