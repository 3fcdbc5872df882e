# Builds consumer/ with the manual's CMake sample for the way that WAY names, and runs it on each
# backend.

cmake_minimum_required(VERSION 3.22)
include(${CMAKE_CURRENT_LIST_DIR}/../docs/samples.cmake)

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

set(build ${WORK_DIR}/build)
string(REPLACE "," ";" backends ${BACKENDS})
set(with_gloo OFF)
if(gloo IN_LIST backends)
  set(with_gloo ON)
endif()

file(REMOVE_RECURSE ${WORK_DIR})
set(sample ${WORK_DIR}/sample.cmake)
read_samples(${SOURCE_DIR} cmake)
foreach(name IN LISTS samples)
  string(REGEX MATCH "^(find_package|add_subdirectory)" way "${${name}_code}")
  if(way STREQUAL WAY AND NOT EXISTS ${sample})
    string(REPLACE path/to/manyworld "\"${SOURCE_DIR}\"" code "${${name}_code}")
    file(WRITE ${sample} "${code}")
  elseif(way STREQUAL WAY OR NOT way)
    message(FATAL_ERROR "${${name}_page}:${${name}_line}: no test builds this sample")
  endif()
endforeach()

if(WAY STREQUAL find_package)
  # The package is moved after installing, and its private dependencies cannot be found.
  run(${CMAKE_COMMAND} --install ${BINARY_DIR} --config ${CONFIG} --prefix ${WORK_DIR}/installed)
  file(RENAME ${WORK_DIR}/installed "${WORK_DIR}/moved prefix")
  set(options "-DCMAKE_PREFIX_PATH=${WORK_DIR}/moved prefix" -DCMAKE_DISABLE_FIND_PACKAGE_spdlog=ON
              -DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON -DCMAKE_DISABLE_FIND_PACKAGE_nlohmann_json=ON)

  # A copy of the short examples needs nothing else.
  file(COPY ${SOURCE_DIR}/examples/basics DESTINATION ${WORK_DIR})
  run(${CMAKE_COMMAND} -S ${WORK_DIR}/basics -B ${WORK_DIR}/basics/build -G ${GENERATOR}
      --no-warn-unused-cli -DCMAKE_CXX_COMPILER=${COMPILER} ${options})
  run(${CMAKE_COMMAND} --build ${WORK_DIR}/basics/build --target send_recv --parallel 1)
  run(${WORK_DIR}/basics/build/send_recv --ws 2)
else()
  set(ENV{CMAKE_CXX_COMPILER_LAUNCHER}
      "sh;${CMAKE_CURRENT_LIST_DIR}/reuse_objects.sh;${BINARY_DIR};${build}/manyworld")
endif()

run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/consumer -B ${build} -G ${GENERATOR}
    --no-warn-unused-cli -DWAY=${WAY} -DSAMPLE=${sample}
    -DCMAKE_CXX_COMPILER=${COMPILER} -DMANYWORLD_WITH_GLOO=${with_gloo}
    -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON -DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON ${options})
run(${CMAKE_COMMAND} --build ${build} --target app pool --parallel 1)
run(${build}/pool)

foreach(backend IN LISTS backends)
  execute_process(COMMAND ${build}/app ${backend} OUTPUT_VARIABLE output
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE auto shm route ${backend})
  set(expected "received tensor([1., 2., 3.]), 12 bytes over ${route}")
  if(NOT output STREQUAL expected)
    message(FATAL_ERROR "On ${backend}, expected \"${expected}\" but got \"${output}\"")
  endif()
endforeach()
