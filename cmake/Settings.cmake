# Compiler settings, output folders and the optional Gloo and CUDA, for every target in this project.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_options(-Wall -Wextra -Wpedantic -Wshadow)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION MATCHES "^12\\.")
  add_compile_options(-Wno-restrict)  # It misfires on `"text" + std::string` (GCC bug 105329).
endif()
if(MANYWORLD_WERROR)
  add_compile_options(-Werror)
endif()
if(MANYWORLD_SANITIZE)
  add_compile_options(-fsanitize=${MANYWORLD_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${MANYWORLD_SANITIZE})
  if(MANYWORLD_SANITIZE MATCHES undefined)
    # That check opens a pipe, and so misfires in a process that is at its limit of descriptors.
    add_compile_options(-fno-sanitize=vptr)
    # This one takes our own declarations of CUDA's and NCCL's types for other types.
    add_compile_options($<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
  endif()
  if(MANYWORLD_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    add_compile_options(-Wno-tsan)  # Asio has fences, beside the locks that TSan does see.
  endif()
endif()

if(MANYWORLD_SELF_CONTAINED)
  set(OPENSSL_USE_STATIC_LIBS ON)
  # Each binary keeps to its own hidden copies, whichever others the process has loaded.
  add_link_options(-static-libstdc++ LINKER:--exclude-libs,ALL LINKER:-Bsymbolic-functions)
endif()

find_package(Threads REQUIRED)

# Gloo's own CMake package is incomplete in some distributions, so look for its files.
if(MANYWORLD_WITH_GLOO)
  find_path(MANYWORLD_GLOO_INCLUDE_DIR gloo/transport/tcp/device.h)
  find_library(MANYWORLD_GLOO_LIBRARY gloo)
  if(MANYWORLD_GLOO_INCLUDE_DIR AND MANYWORLD_GLOO_LIBRARY)
    add_library(manyworld_gloo_library UNKNOWN IMPORTED)
    set_target_properties(manyworld_gloo_library PROPERTIES
      IMPORTED_LOCATION ${MANYWORLD_GLOO_LIBRARY}
      INTERFACE_INCLUDE_DIRECTORIES ${MANYWORLD_GLOO_INCLUDE_DIR}
      INTERFACE_COMPILE_OPTIONS -idirafter${PROJECT_SOURCE_DIR}/src/channel/gloo/missing)
  else()
    message(STATUS "Gloo was not found (libgloo-dev): building without the gloo backend")
  endif()
endif()

# Only the headers are needed: the CUDA driver and NCCL are loaded when a GPU is first used.
set(MANYWORLD_HAS_CUDA OFF)
if(MANYWORLD_WITH_CUDA)
  set(toolkits ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH)
  find_path(MANYWORLD_CUDA_INCLUDE_DIR cuda_runtime.h HINTS ${toolkits} PATHS /usr/local/cuda
            PATH_SUFFIXES include)
  find_path(MANYWORLD_NCCL_INCLUDE_DIR nccl.h HINTS ENV NCCL_HOME ${MANYWORLD_CUDA_INCLUDE_DIR}
            PATH_SUFFIXES include)
  if(MANYWORLD_CUDA_INCLUDE_DIR AND MANYWORLD_NCCL_INCLUDE_DIR)
    set(MANYWORLD_HAS_CUDA ON)
    add_library(manyworld_cuda_headers INTERFACE IMPORTED)
    target_include_directories(manyworld_cuda_headers INTERFACE
      ${MANYWORLD_CUDA_INCLUDE_DIR} ${MANYWORLD_NCCL_INCLUDE_DIR})
  else()
    message(STATUS "The CUDA toolkit or nccl.h was not found: building without GPU support")
  endif()
endif()
