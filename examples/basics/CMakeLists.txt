# The short examples.

add_library(manyworld_basics STATIC launch.cpp)
target_link_libraries(manyworld_basics PUBLIC manyworld::manyworld manyworld_process
                                       PRIVATE CLI11::CLI11 manyworld_text)
# It only parses arguments, and optimising CLI11 takes a long time.
target_compile_options(manyworld_basics PRIVATE -O0)

foreach(example IN ITEMS send_recv smoke collectives collectives_multi_world)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE manyworld_basics)
endforeach()
