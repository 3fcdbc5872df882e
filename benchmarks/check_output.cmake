# Runs every case once, briefly, and checks the form of the output. It asserts no speed.

cmake_minimum_required(VERSION 3.22)

set(brief --rounds 1 --seconds 0.002)

set(contenders manyworld/shm manyworld/tcp)
if(HAS_GLOO)
  list(APPEND contenders manyworld/gloo gloo/gloo)
endif()
set(expected "")
foreach(contest latency/4/us latency/65536/us latency/4194304/us latency/67108864/us
                rate/64/messages/s all_reduce/4/us all_reduce/16777216/us)
  list(TRANSFORM contenders PREPEND ${contest}/ OUTPUT_VARIABLE rows)
  list(APPEND expected ${rows})
endforeach()
foreach(fault crash freeze rejoin)
  list(APPEND expected ${fault}/4/ms/manyworld/shm)
endforeach()
list(APPEND expected large_crash/any/ms/manyworld/shm large_crash/any/ms/manyworld/tcp)
foreach(unit "us added" "ms delay" "x of one")
  list(APPEND expected "serving/4/${unit}/manyworld/shm" "serving/4/${unit}/manyworld/tcp")
endforeach()

execute_process(COMMAND ${BENCH} --json ${brief} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" lines "${output}")
set(found "")
foreach(line IN LISTS lines)
  foreach(field case system route bytes value unit)
    string(JSON ${field} GET "${line}" ${field})
  endforeach()
  # A difference of two brief timings can have either sign.
  if(NOT value GREATER 0 AND NOT unit STREQUAL "us added")
    message(FATAL_ERROR "Not a positive value: ${line}")
  endif()
  if(case STREQUAL large_crash)
    set(bytes any)  # It depends on the machine's memory.
  endif()
  list(APPEND found ${case}/${bytes}/${unit}/${system}/${route})
endforeach()
if(NOT found STREQUAL expected)
  message(FATAL_ERROR "Expected\n  ${expected}\nbut got\n  ${found}")
endif()

execute_process(COMMAND ${BENCH} --case latency --route tcp --bytes 3KiB ${brief}
                OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
if(NOT table MATCHES "latency +3 KiB +manyworld +tcp +[0-9.]+ +us" OR table MATCHES "shm|rate")
  message(FATAL_ERROR "The filters gave the wrong table:\n${table}")
endif()

execute_process(COMMAND ${BENCH} --bytes 5 RESULT_VARIABLE status ERROR_VARIABLE complaint)
if(status EQUAL 0 OR NOT complaint MATCHES "no case matches")
  message(FATAL_ERROR "Filters that match nothing gave status ${status}: ${complaint}")
endif()
