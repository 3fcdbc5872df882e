# The extension module, the importable package in the build folder, and what goes into a wheel.

execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "nanobind was not found; run: ${Python_EXECUTABLE} -m pip install nanobind")
endif()

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
# It takes the stable ABI only in a wheel that asks for that.
nanobind_add_module(manyworld_extension STABLE_ABI NB_DOMAIN manyworld NB_SUPPRESS_WARNINGS ${sources})
get_target_property(nanobind_library manyworld_extension LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX ^nanobind-static)
target_compile_options(${nanobind_library} PRIVATE -w)
manyworld_expose_headers(manyworld_extension PRIVATE core src/core)
manyworld_expose_headers(manyworld_extension PRIVATE link src/link)
manyworld_expose_headers(manyworld_extension PRIVATE channel src/channel)
target_compile_definitions(manyworld_extension PRIVATE MANYWORLD_VERSION="${PROJECT_VERSION}")
target_link_libraries(manyworld_extension PRIVATE
                      manyworld::manyworld $<TARGET_NAME_IF_EXISTS:manyworld::serving>)
# A RUNPATH would hide the interpreter's own RPATH. Under conda the system's libstdc++ and OpenSSL
# would then be loaded, and be too old for a later `import torch` or `import ssl`.
target_link_options(manyworld_extension PRIVATE LINKER:--disable-new-dtags)
set_target_properties(manyworld_extension PROPERTIES
  OUTPUT_NAME _core
  LIBRARY_OUTPUT_DIRECTORY $<1:${CMAKE_CURRENT_BINARY_DIR}/manyworld>
  INSTALL_RPATH $ORIGIN/lib)

# With this build folder on PYTHONPATH, the package is imported from the sources.
add_custom_target(manyworld_python ALL
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/link_package.py
          ${CMAKE_CURRENT_BINARY_DIR} ${PROJECT_VERSION}
  DEPENDS manyworld_extension VERBATIM)

# A wheel has the library and its modules in manyworld/lib/, and the command in manyworld/bin/.
if(SKBUILD)
  # A wheel has no symbolic links, so each name of the library would be a copy.
  set_property(TARGET manyworld PROPERTY VERSION)
  add_custom_target(manyworld_wheel)
  add_dependencies(manyworld_wheel manyworld_extension manyworld_command)
  install(TARGETS manyworld_extension LIBRARY DESTINATION manyworld COMPONENT manyworld_python)
endif()
