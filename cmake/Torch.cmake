# Finds libtorch for the tests and examples that use it, as the target manyworld_libtorch.
#
# The environment variable MANYWORLD_TORCH_ENV names an unpacked libtorch, a conda environment, or a
# virtual environment with torch. Without it, or under a sanitizer, there is no such target.

if(TARGET manyworld_libtorch OR MANYWORLD_SANITIZE)
  return()
endif()

# Remembered, since the build tool may run CMake again in another environment.
if(DEFINED ENV{MANYWORLD_TORCH_ENV})
  set(MANYWORLD_TORCH_ENV "$ENV{MANYWORLD_TORCH_ENV}" CACHE PATH "A prefix with libtorch" FORCE)
endif()
if(NOT MANYWORLD_TORCH_ENV)
  return()
endif()

# torch's own CMake package also wants protobuf, MKL and a CUDA compiler, so look for its files.
file(GLOB torch_roots "${MANYWORLD_TORCH_ENV}/lib/python3*/site-packages/torch")
set(torch_root "")
foreach(root IN LISTS torch_roots MANYWORLD_TORCH_ENV)
  if(EXISTS "${root}/include/ATen/core/Tensor.h" AND EXISTS "${root}/lib/libtorch_cpu.so")
    set(torch_root "${root}")
  endif()
endforeach()
if(NOT torch_root)
  message(FATAL_ERROR "MANYWORLD_TORCH_ENV is \"${MANYWORLD_TORCH_ENV}\", which has no libtorch")
endif()

add_library(manyworld_libtorch INTERFACE IMPORTED GLOBAL)
target_include_directories(manyworld_libtorch INTERFACE
  "${torch_root}/include" "${torch_root}/include/torch/csrc/api/include")
target_link_libraries(manyworld_libtorch INTERFACE
  "${torch_root}/lib/libtorch_cpu.so" "${torch_root}/lib/libc10.so")
# conda's libtorch needs the newer libstdc++ beside it, which the loader finds and the linker need not.
target_link_options(manyworld_libtorch INTERFACE LINKER:--allow-shlib-undefined)
if(EXISTS "${torch_root}/lib/libtorch_cuda.so")
  # It registers itself as it loads, and nothing refers to it.
  target_link_libraries(manyworld_libtorch INTERFACE
    -Wl,--push-state,--no-as-needed "${torch_root}/lib/libtorch_cuda.so" -Wl,--pop-state)
endif()
