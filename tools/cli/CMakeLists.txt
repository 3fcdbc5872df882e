# The manyworld command.

find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(manyworld_command
  environment.cpp event_collector.cpp fault_injector.cpp flags.cpp main.cpp output_queue.cpp run.cpp
  status_json.cpp status_metrics.cpp status_table.cpp)
target_link_libraries(manyworld_command
  PRIVATE manyworld_chaos CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(manyworld_command PRIVATE MANYWORLD_VERSION="${PROJECT_VERSION}")
# These run once and are all templates, which the optimiser takes three times as long over.
set_source_files_properties(flags.cpp status_json.cpp PROPERTIES COMPILE_OPTIONS -O0)

file(RELATIVE_PATH library_dir ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(manyworld_command PROPERTIES
  OUTPUT_NAME manyworld INSTALL_RPATH "$ORIGIN/${library_dir}")
if(MANYWORLD_BUILD_COMMAND)
  install(TARGETS manyworld_command
          RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR} COMPONENT manyworld_runtime)
endif()
