# The library, built from layers, and its modules.

find_path(MANYWORLD_ASIO_INCLUDE_DIR asio/io_context.hpp)
if(NOT MANYWORLD_ASIO_INCLUDE_DIR)
  message(FATAL_ERROR "Stand-alone Asio was not found; install libasio-dev")
endif()
find_package(spdlog REQUIRED)

# Makes `folder` includable as "<name>/file.hpp" for those who link `target`, and for nobody else, so
# that an include against the direction of the layers fails the build.
function(manyworld_expose_headers target scope name folder)
  set(root ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${root})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${root}/${name} SYMBOLIC)
  target_include_directories(${target} ${scope} ${root} ${PROJECT_SOURCE_DIR}/include)
endfunction()

function(manyworld_hide_symbols target)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# manyworld_add_layer(name folder [USES layer...] SOURCES file...)
function(manyworld_add_layer name folder)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "USES;SOURCES")
  list(TRANSFORM arg_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/${folder}/)
  list(TRANSFORM arg_USES PREPEND manyworld_)
  add_library(manyworld_${name} OBJECT ${arg_SOURCES})
  manyworld_expose_headers(manyworld_${name} PUBLIC ${name} ${folder})
  manyworld_hide_symbols(manyworld_${name})
  target_compile_options(manyworld_${name} PRIVATE -fno-semantic-interposition)
  target_link_libraries(manyworld_${name} PUBLIC ${arg_USES})
endfunction()

manyworld_add_layer(core src/core SOURCES
  buffer_pool.cpp control_loop.cpp layout.cpp log.cpp names.cpp operation.cpp process.cpp tensor.cpp
  tensor_text.cpp text.cpp user_code.cpp workers.cpp)
target_include_directories(manyworld_core SYSTEM PRIVATE ${MANYWORLD_ASIO_INCLUDE_DIR})
target_link_libraries(manyworld_core PRIVATE spdlog::spdlog Threads::Threads)

manyworld_add_layer(link src/link USES core SOURCES
  address.cpp description.cpp dialer.cpp exchange.cpp frame.cpp handshake.cpp listener.cpp
  rendezvous.cpp resolver.cpp ring.cpp shm_link.cpp shm_setup.cpp tcp_link.cpp)

if(MANYWORLD_HAS_CUDA)
  set(gpu_sources cuda/cuda_gpu.cpp cuda/driver.cpp)
  set(gpu_channels cuda_ipc/cuda_ipc_channel.cpp cuda_ipc/staging.cpp nccl/nccl_channel.cpp
                   nccl/nccl_library.cpp)
else()
  set(gpu_sources absent.cpp)
  set(gpu_channels gpu_absent.cpp)
endif()

manyworld_add_layer(gpu src/gpu USES core SOURCES memory.cpp tensor_copy.cpp ${gpu_sources})

manyworld_add_layer(channel src/channel USES core link gpu SOURCES
  communicator.cpp gpu_profile.cpp module.cpp ${gpu_channels})
if(MANYWORLD_HAS_CUDA)
  target_link_libraries(manyworld_gpu PRIVATE manyworld_cuda_headers)
  target_link_libraries(manyworld_channel PRIVATE manyworld_cuda_headers)
endif()
target_link_libraries(manyworld_channel PRIVATE ${CMAKE_DL_LIBS})

manyworld_add_layer(watchdog watchdog USES core SOURCES liveness.cpp watchdog.cpp)

manyworld_add_layer(worlds worlds USES core link gpu channel watchdog SOURCES
  api.cpp channels.cpp connector.cpp context.cpp departure.cpp directory.cpp inbound.cpp inbox.cpp
  landing.cpp manager.cpp matcher.cpp member.cpp operations.cpp outbound.cpp parcel.cpp placement.cpp
  ports.cpp progress.cpp roster.cpp send_queue.cpp session.cpp slot.cpp world.cpp)

set(MANYWORLD_LAYERS
    manyworld_core manyworld_link manyworld_gpu manyworld_channel manyworld_watchdog manyworld_worlds)

add_library(manyworld SHARED)
add_library(manyworld::manyworld ALIAS manyworld)
target_link_libraries(manyworld PRIVATE ${MANYWORLD_LAYERS})
target_compile_features(manyworld PUBLIC cxx_std_20)
target_include_directories(manyworld PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Its detached workers and its at-fork hook must outlive a dlclose.
target_link_options(manyworld PRIVATE
  LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
# Releases promise source compatibility only, so each minor version has its own soname.
set_target_properties(manyworld PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

if(TARGET manyworld_gloo_library)
  get_property(multi_config GLOBAL PROPERTY GENERATOR_IS_MULTI_CONFIG)
  add_library(manyworld_gloo MODULE
    ${PROJECT_SOURCE_DIR}/src/channel/gloo/gloo_channel.cpp
    ${PROJECT_SOURCE_DIR}/src/channel/gloo/module.cpp)
  manyworld_expose_headers(manyworld_gloo PRIVATE channel src/channel)
  manyworld_expose_headers(manyworld_gloo PRIVATE link src/link)
  manyworld_hide_symbols(manyworld_gloo)
  target_link_libraries(manyworld_gloo PRIVATE manyworld_gloo_library Threads::Threads)
  set_target_properties(manyworld_gloo PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/$<$<BOOL:${multi_config}>:$<CONFIG>/>manyworld)
  add_dependencies(manyworld manyworld_gloo)
endif()
