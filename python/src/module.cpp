// The extension module manyworld._core.
#include "module.hpp"

#include "channel/nccl_file.hpp"
#include "convert.hpp"
#include "manyworld/gpu.hpp"
#include "tensors.hpp"

namespace manyworld::python {
namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Exception& failure) {
    try {
      const nb::object exception = to_python(failure.error());
      PyErr_SetObject(exception.type().ptr(), exception.ptr());
    } catch (nb::python_error& interruption) {
      interruption.restore();
    }
  }
}

void bind(nb::module_& module) {
  // What the library's threads still hold at exit is left to the operating system.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("__version__") = MANYWORLD_VERSION;

  bind_tensor(module);
  bind_blocks(module);
  bind_work(module);
  bind_message(module);
  bind_world(module);
  bind_manager(module);
  bind_status(module);
  bind_request(module);
  bind_pool(module);
  bind_replica(module);
  bind_torch_store(module);

  module.def(
      "record_stream",
      [](nb::handle tensor, nb::handle stream) {
        Importer importer(stream);
        const Tensor memory = importer.one(tensor, "tensor", Use::share);
        without_gil([&] { record_stream(memory, importer.stream()).value(); });
      },
      required("tensor"), or_none("stream"));
  module.def("gpu_count", [] { return without_gil([] { return gpu_count().value(); }); });
  module.def(
      "warm_up",
      [](nb::handle device) {
        const Device chosen = device_from(device, "device");
        without_gil([&] { warm_up(chosen).value(); });
      },
      required("device"));
  module.def("_prefer_nccl_file",
             [](nb::handle path) { detail::prefer_nccl_file(bytes_from(path, "path")); });
  nb::class_<GpuPause>(module, "_GpuPause").def("end", &GpuPause::end);
  module.def(
      "_pause_gpu",
      [](nb::handle device, nb::handle timeout) {
        const Device chosen = device_from(device, "device");
        const Duration limit = timeout_from(timeout).value_or(Duration::max());
        return without_gil([&] { return pause_gpu(chosen, limit).value(); });
      },
      required("device"), required("timeout"));
  module.def("_shut_out_threads", &shut_out_threads);
  module.def("_forget_threads", &forget_threads);
}

}  // namespace
}  // namespace manyworld::python

NB_MODULE(_core, bound) { manyworld::python::bind(bound); }
