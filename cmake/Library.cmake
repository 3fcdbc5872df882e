# The library, built from layers, and its modules.

include(${CMAKE_CURRENT_LIST_DIR}/Packages.cmake)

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

# manyworld_add_layer(name folder [USES layer...] [SOURCES file...])
#
# Its sources are those in the folder itself, and the SOURCES, which are in subfolders.
function(manyworld_add_layer name folder)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "USES;SOURCES")
  list(TRANSFORM arg_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/${folder}/)
  file(GLOB own_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cpp)
  list(TRANSFORM arg_USES PREPEND manyworld_)
  add_library(manyworld_${name} OBJECT ${own_sources} ${arg_SOURCES})
  manyworld_expose_headers(manyworld_${name} PUBLIC ${name} ${folder})
  manyworld_hide_symbols(manyworld_${name})
  target_compile_options(manyworld_${name} PRIVATE -fno-semantic-interposition -fno-plt)
  target_link_libraries(manyworld_${name} PUBLIC ${arg_USES})
endfunction()

manyworld_add_layer(core src/core)
target_include_directories(manyworld_core SYSTEM PRIVATE ${MANYWORLD_ASIO_INCLUDE_DIR})
target_link_libraries(manyworld_core PRIVATE
  $<IF:$<BOOL:${MANYWORLD_SELF_CONTAINED}>,spdlog::spdlog_header_only,spdlog::spdlog> Threads::Threads)
# So that Asio allocates with `new`, which has the memory reserve behind it.
target_compile_definitions(manyworld_core PRIVATE ASIO_DISABLE_STD_ALIGNED_ALLOC)
# The simulator replaces these at the link, so no other file may have them inlined.
set_source_files_properties(${PROJECT_SOURCE_DIR}/src/core/control_loop.cpp
  ${PROJECT_SOURCE_DIR}/src/core/workers.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(manyworld_wrapped_new OBJECT ${PROJECT_SOURCE_DIR}/src/core/wrapped/operator_new.cpp)
manyworld_expose_headers(manyworld_wrapped_new PRIVATE core src/core)
manyworld_hide_symbols(manyworld_wrapped_new)
target_compile_options(manyworld_wrapped_new PRIVATE -fno-plt)

# Lets a shared library's allocations fall back on the memory reserve. It exports only Manyworld's
# own symbols, so that it also calls its own copies of std::string, std::vector and the like.
function(manyworld_use_memory_reserve target)
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:manyworld_wrapped_new>)
  target_link_options(${target} PRIVATE
    LINKER:--wrap=_Znwm LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
endfunction()

manyworld_add_layer(link src/link USES core)
target_link_libraries(manyworld_link PRIVATE OpenSSL::SSL)
# It includes the kernel's own tcp.h.
set_source_files_properties(${PROJECT_SOURCE_DIR}/src/link/tcp_path.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

manyworld_add_layer(http src/http USES core link)
target_include_directories(manyworld_http SYSTEM PRIVATE ${MANYWORLD_BOOST_INCLUDE_DIR})

if(MANYWORLD_HAS_CUDA)
  file(GLOB gpu_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src/gpu
       ${PROJECT_SOURCE_DIR}/src/gpu/cuda/*.cpp)
  file(GLOB gpu_channels CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src/channel
       ${PROJECT_SOURCE_DIR}/src/channel/cuda_ipc/*.cpp ${PROJECT_SOURCE_DIR}/src/channel/nccl/*.cpp)
else()
  set(gpu_sources absent/gpu.cpp)
  set(gpu_channels absent/gpu_channels.cpp)
endif()

manyworld_add_layer(gpu src/gpu USES core SOURCES ${gpu_sources})

manyworld_add_layer(channel src/channel USES core link gpu SOURCES ${gpu_channels})
if(MANYWORLD_HAS_CUDA)
  target_link_libraries(manyworld_gpu PRIVATE manyworld_cuda_headers)
  # The kernel's text, as a string literal.
  set(ptx_file ${PROJECT_SOURCE_DIR}/src/gpu/cuda/copy_kernel.ptx)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ptx_file})
  file(READ ${ptx_file} ptx_text)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/kernels/copy_kernel.ptx.inc
       CONTENT "R\"ptx(@ptx_text@)ptx\"\n" @ONLY)
  target_include_directories(manyworld_gpu PRIVATE ${PROJECT_BINARY_DIR}/kernels)
  target_link_libraries(manyworld_channel PRIVATE manyworld_cuda_headers OpenSSL::Crypto)
endif()
target_link_libraries(manyworld_channel PRIVATE ${CMAKE_DL_LIBS})

manyworld_add_layer(collective src/collective USES core link gpu channel)

manyworld_add_layer(watchdog watchdog USES core)

add_subdirectory(${PROJECT_SOURCE_DIR}/worlds/protocol)

file(GLOB worlds_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/worlds
     ${PROJECT_SOURCE_DIR}/worlds/*/*.cpp)
list(FILTER worlds_sources EXCLUDE REGEX "^protocol/")
manyworld_add_layer(worlds worlds USES core link gpu channel collective watchdog protocol
                    SOURCES ${worlds_sources})

set(MANYWORLD_LAYERS manyworld_core manyworld_link manyworld_http manyworld_gpu manyworld_channel
                     manyworld_collective manyworld_watchdog manyworld_protocol manyworld_worlds)

add_library(manyworld SHARED)
add_library(manyworld::manyworld ALIAS manyworld)
target_link_libraries(manyworld PRIVATE ${MANYWORLD_LAYERS})
target_compile_features(manyworld PUBLIC cxx_std_20)
target_include_directories(manyworld PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Its detached workers and its at-fork hook must outlive a dlclose.
target_link_options(manyworld PRIVATE LINKER:-z,nodelete)
manyworld_use_memory_reserve(manyworld)
# Releases promise source compatibility only, so each minor version has its own soname.
set_target_properties(manyworld PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

if(TARGET manyworld_gloo_library)
  get_property(multi_config GLOBAL PROPERTY GENERATOR_IS_MULTI_CONFIG)
  file(GLOB gloo_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/channel/gloo/*.cpp)
  add_library(manyworld_gloo MODULE ${gloo_sources})
  manyworld_expose_headers(manyworld_gloo PRIVATE channel src/channel)
  manyworld_expose_headers(manyworld_gloo PRIVATE link src/link)
  manyworld_hide_symbols(manyworld_gloo)
  target_link_libraries(manyworld_gloo PRIVATE manyworld_gloo_library Threads::Threads)
  set_target_properties(manyworld_gloo PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/$<$<BOOL:${multi_config}>:$<CONFIG>/>manyworld)
  add_dependencies(manyworld manyworld_gloo)
endif()
