# Builds consumer/ against Manyworld in the way that WAY names, and runs it on each backend.

cmake_minimum_required(VERSION 3.22)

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
if(WAY STREQUAL find_package)
  # The package is moved after installing, and its private dependencies cannot be found.
  run(${CMAKE_COMMAND} --install ${BINARY_DIR} --config ${CONFIG} --prefix ${WORK_DIR}/installed)
  file(RENAME ${WORK_DIR}/installed "${WORK_DIR}/moved prefix")
  set(options "-DCMAKE_PREFIX_PATH=${WORK_DIR}/moved prefix" -DCMAKE_DISABLE_FIND_PACKAGE_spdlog=ON
              -DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON)
else()
  set(ENV{CMAKE_CXX_COMPILER_LAUNCHER}
      "sh;${CMAKE_CURRENT_LIST_DIR}/reuse_objects.sh;${BINARY_DIR};${build}/manyworld")
  set(options -DMANYWORLD_SOURCE_DIR=${SOURCE_DIR})
endif()

run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/consumer -B ${build} -G ${GENERATOR}
    --no-warn-unused-cli -DCMAKE_CXX_COMPILER=${COMPILER} -DMANYWORLD_WITH_GLOO=${with_gloo}
    -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON -DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON ${options})
run(${CMAKE_COMMAND} --build ${build} --target consumer --parallel 1)

foreach(backend IN LISTS backends)
  execute_process(COMMAND ${build}/consumer ${backend} OUTPUT_VARIABLE output
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE auto shm route ${backend})
  set(expected "received tensor([1., 2., 3.]), 12 bytes over ${route}")
  if(NOT output STREQUAL expected)
    message(FATAL_ERROR "On ${backend}, expected \"${expected}\" but got \"${output}\"")
  endif()
endforeach()
