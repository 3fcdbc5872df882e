# Runs every case of --gpu once, briefly, and checks the form of the output. It asserts no speed.

cmake_minimum_required(VERSION 3.22)

set(ENV{LD_LIBRARY_PATH} ${DOUBLE}:$ENV{LD_LIBRARY_PATH})
set(brief --gpu --rounds 1 --seconds 0.002)

set(expected "")
foreach(comparison latency/us throughput/MB/s rate/messages/s)
  list(APPEND expected ${comparison}/manyworld/nccl ${comparison}/manyworld/cuda_ipc ${comparison}/nccl/nccl)
endforeach()
list(APPEND expected all_reduce/us/manyworld/nccl all_reduce/us/nccl/nccl)
foreach(fault crash crash_pause freeze_pause rejoin)
  list(APPEND expected ${fault}/ms/manyworld/nccl)
endforeach()

set(ENV{GPU_DOUBLE_DEVICES} 1)
execute_process(COMMAND ${BENCH} --json ${brief} --bytes 4KiB
                        --case latency,throughput,rate,all_reduce,crash,crash_pause,freeze_pause,rejoin
                OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" lines "${output}")
set(found "")
foreach(line IN LISTS lines)
  foreach(field case system route value unit)
    string(JSON ${field} GET "${line}" ${field})
  endforeach()
  if(NOT value GREATER 0)
    message(FATAL_ERROR "Not a positive value: ${line}")
  endif()
  list(APPEND found ${case}/${unit}/${system}/${route})
endforeach()
if(NOT found STREQUAL expected)
  message(FATAL_ERROR "Expected\n  ${expected}\nbut got\n  ${found}")
endif()

set(ENV{GPU_DOUBLE_DEVICES} 2)
execute_process(COMMAND ${BENCH} ${brief} --case throughput --route nccl --bytes 4MiB
                OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
if(NOT table MATCHES "a GPU each.*vs nccl.*manyworld +nccl[^\n]+x \\([^\n]+\\) +at least 0.950x nccl: (met|MISSED)")
  message(FATAL_ERROR "The table lacks the placement, the ratio or the target:\n${table}")
endif()

set(ENV{GPU_DOUBLE_DEVICES} 0)
execute_process(COMMAND ${BENCH} --gpu RESULT_VARIABLE status ERROR_VARIABLE complaint)
if(status EQUAL 0 OR NOT complaint MATCHES "needs a GPU")
  message(FATAL_ERROR "A run without a GPU gave status ${status}: ${complaint}")
endif()
