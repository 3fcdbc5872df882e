# What scripts/gpu-bundle takes from this build, and the bundle's short form on the double.

set(programs
  manyworld_collectives_test manyworld_conformance_test manyworld_driven_process
  manyworld_forwarding_nccl manyworld_gpu_probes manyworld_gpu_test manyworld_nccl_rank
  manyworld_serving_chaos manyworld_serving_test)
if(MANYWORLD_BUILD_EXAMPLES)
  list(APPEND programs demo_tests multi_world single_world)
endif()
if(MANYWORLD_BUILD_BENCHMARKS)
  list(APPEND programs manyworld_bench)
endif()
if(TARGET manyworld_gloo)
  list(APPEND programs manyworld_gloo)
endif()
add_custom_target(manyworld_gpu_bundle_parts)
add_dependencies(manyworld_gpu_bundle_parts ${programs})

# The script adds the libraries that these are linked to.
list(TRANSFORM programs REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE parts)
list(APPEND parts ${broken}
  $<TARGET_SONAME_FILE:manyworld_double_cuda> $<TARGET_SONAME_FILE:manyworld_double_nccl>)
if(MANYWORLD_BUILD_PYTHON)
  add_dependencies(manyworld_gpu_bundle_parts manyworld_python)
  foreach(folder manyworld manyworld_torch manyworld.dist-info)
    list(APPEND parts ${PROJECT_BINARY_DIR}/python/${folder})
  endforeach()
endif()
list(JOIN parts "\n" parts)
file(GENERATE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/parts.txt CONTENT "${parts}\n")

add_test(NAME GpuBundle.CountsStopsAndResumes COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run_test.sh)
set_tests_properties(GpuBundle.CountsStopsAndResumes PROPERTIES TIMEOUT 120)
if(MANYWORLD_BUILD_EXAMPLES)
  add_test(NAME GpuBundle.PassesOnTheDoubleFromAnotherPath
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/short_form_test.sh ${PROJECT_BINARY_DIR}
                   ${Python_EXECUTABLE})
  set_tests_properties(GpuBundle.PassesOnTheDoubleFromAnotherPath PROPERTIES TIMEOUT 600)
endif()
