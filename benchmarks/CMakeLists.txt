# manyworld_bench. A new case or system is one file here and one line in catalog.hpp.

find_package(CLI11 REQUIRED)

add_executable(manyworld_bench
  gpu_payload.cpp gpu_setup.cpp helper_process.cpp main.cpp ping_pong.cpp ranks.cpp report.cpp
  selection.cpp steady_traffic.cpp transfer.cpp two_ranks.cpp usage.cpp
  cases/all_reduce.cpp cases/behind_bulk.cpp cases/bulk.cpp cases/churn.cpp cases/faults.cpp
  cases/gpu_faults.cpp cases/gpu_transfers.cpp cases/large_crash.cpp cases/latency.cpp
  cases/network.cpp cases/oversubscribed.cpp
  cases/rate.cpp cases/receive.cpp cases/shrink.cpp cases/sparse.cpp cases/worlds.cpp
  systems/bare_ring.cpp systems/bare_socket.cpp systems/bare_tls.cpp systems/rank_socket.cpp
  systems/manyworld.cpp)
target_include_directories(manyworld_bench PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(manyworld_bench
  PRIVATE manyworld::manyworld manyworld_gpu_tools manyworld_process manyworld_slow_link
          manyworld_translated_ports CLI11::CLI11 OpenSSL::SSL)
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

# The sanitizers would report Open MPI's own leaks and threads.
set(has_mpi FALSE)
if(MANYWORLD_WITH_MPI AND NOT MANYWORLD_SANITIZE)
  set(MPI_CXX_SKIP_MPICXX TRUE)
  find_package(MPI QUIET COMPONENTS CXX)
  if(MPI_CXX_FOUND AND MPIEXEC_EXECUTABLE)
    # The options that the benchmark gives to mpirun are Open MPI's own.
    include(CheckCXXSymbolExists)
    include(CMakePushCheckState)
    cmake_push_check_state(RESET)
    set(CMAKE_REQUIRED_LIBRARIES MPI::MPI_CXX)
    check_cxx_symbol_exists(OPEN_MPI mpi.h MANYWORLD_MPI_IS_OPEN_MPI)
    cmake_pop_check_state()
    if(MANYWORLD_MPI_IS_OPEN_MPI)
      set(has_mpi TRUE)
    endif()
  endif()
  if(NOT has_mpi)
    message(STATUS "Open MPI was not found (libopenmpi-dev): manyworld_bench will leave it out")
  endif()
endif()
if(has_mpi)
  add_library(manyworld_bench_mpi MODULE systems/mpi_module.cpp)
  target_include_directories(manyworld_bench_mpi PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}
    $<TARGET_PROPERTY:manyworld::manyworld,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(manyworld_bench_mpi PRIVATE MPI::MPI_CXX)
  add_dependencies(manyworld_bench manyworld_bench_mpi)
  target_sources(manyworld_bench PRIVATE systems/mpi.cpp)
  target_compile_definitions(manyworld_bench PRIVATE
    MANYWORLD_BENCH_MPIRUN="${MPIEXEC_EXECUTABLE}"
    MANYWORLD_BENCH_MPI_MODULE="$<TARGET_FILE:manyworld_bench_mpi>")
  target_link_libraries(manyworld_bench PRIVATE ${CMAKE_DL_LIBS})
endif()

if(MANYWORLD_HAS_CUDA)
  target_sources(manyworld_bench PRIVATE systems/nccl.cpp)
  target_compile_definitions(manyworld_bench PRIVATE MANYWORLD_BENCH_NCCL)
  target_link_libraries(manyworld_bench PRIVATE manyworld_cuda_headers ${CMAKE_DL_LIBS})
endif()

# scripts/count-instructions compiles this file itself, against the version that it measures.
add_executable(round_trip_instructions round_trip_instructions.cpp)
target_link_libraries(round_trip_instructions PRIVATE manyworld::manyworld)

if(MANYWORLD_BUILD_TESTS)
  enable_testing()
  foreach(receive recv_into recv_any)
    add_test(NAME Benchmark.MakesRoundTrips.${receive} COMMAND round_trip_instructions ${receive} 2 100)
    set_tests_properties(Benchmark.MakesRoundTrips.${receive} PROPERTIES TIMEOUT 120)
  endforeach()
  add_test(NAME Benchmark.ReportsEveryCase
           COMMAND ${CMAKE_COMMAND} -DBENCH=$<TARGET_FILE:manyworld_bench> -DHAS_GLOO=${has_gloo}
                   -DHAS_MPI=${has_mpi} -P ${CMAKE_CURRENT_SOURCE_DIR}/check_output.cmake)
  set_tests_properties(Benchmark.ReportsEveryCase PROPERTIES TIMEOUT 120 PROCESSORS 2)
  if(MANYWORLD_HAS_CUDA)
    add_test(NAME Benchmark.ReportsEveryGpuCase
             COMMAND ${CMAKE_COMMAND} -DBENCH=$<TARGET_FILE:manyworld_bench>
                     -DDOUBLE=$<TARGET_FILE_DIR:manyworld_double_cuda>
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/check_gpu_output.cmake)
    set_tests_properties(Benchmark.ReportsEveryGpuCase PROPERTIES TIMEOUT 120 PROCESSORS 2)
  endif()
endif()
