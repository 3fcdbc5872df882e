# Compiler settings, output folders and the optional Gloo, for every target in this project.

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
  if(MANYWORLD_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    add_compile_options(-Wno-tsan)  # Asio has fences, beside the locks that TSan does see.
  endif()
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
      INTERFACE_INCLUDE_DIRECTORIES ${MANYWORLD_GLOO_INCLUDE_DIR})
  else()
    message(STATUS "Gloo was not found (libgloo-dev): building without the gloo backend")
  endif()
endif()
