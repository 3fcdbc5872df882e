// Binds Replica and Call. manyworld/serving/ gives them their Python form.
#include "manyworld/serving/replica.hpp"

#include "convert.hpp"
#include "handlers.hpp"
#include "module.hpp"
#include "options.hpp"
#include "request.hpp"
#include "work.hpp"

namespace manyworld::python {
namespace {

using nb::handle;

void read_addresses(handle given, ReplicaOptions& options) {
  if (!PyList_Check(given.ptr()) && !PyTuple_Check(given.ptr())) {
    if (!PyUnicode_Check(given.ptr())) wrong_type("address", "a str or a list of them", given);
    options.address = string_from(given, "address");
    return;
  }
  std::vector<std::string>& more = options.more_addresses;
  for (const handle each : nb::tuple(given)) more.push_back(string_from(each, "each address"));
  if (more.empty()) raise(PyExc_ValueError, "address is an empty list; give at least one pool's");
  options.address = more.front();
  more.erase(more.begin());
}

World group_from(handle group) {
  if (group.is_none()) return {};
  if (!nb::isinstance<World>(group)) wrong_type("group", "a World", group);
  return nb::cast<World>(group);
}

void construct_replica(Replica* self, const nb::dict& own, const nb::dict& world, handle log,
                       const nb::dict& manager) {
  ReplicaOptions options{
      .stage = int_from(own["stage"], "stage"),
      .world = world_options_from(world),
      .manager = manager_options_from(manager, log),
      .name = string_or_empty(own["name"], "name"),
      .model = string_from(own["model"], "model"),
      .version = string_from(own["version"], "version"),
      .resumable = bool_from(own["resumable"], "resumable"),
      .max_conversations = unsigned_from(own["max_conversations"], "max_conversations"),
      .http = string_or_empty(own["http"], "http"),
      .group = group_from(own["group"])};
  read_addresses(own["address"], options);
  if (const nb::object on_evicted = own["on_evicted"]; !on_evicted.is_none()) {
    options.on_evicted = [callback = share(on_evicted)](const Error& error) {
      with_gil([&] { call(callback.get(), to_python(error)); });
    };
  }
  const WithoutGil released;
  new (self) Replica(std::move(options));
}

/// `start(request, call)` must not wait.
void run_calls(Replica& self, handle start, handle concurrency, handle borrow) {
  const AsyncOptions options{unsigned_from(concurrency, "concurrency"),
                             bool_from(borrow, "borrow")};
  const AsyncHandler hand_over = [&](Request request, const Call& answer) {
    if (!with_gil([&] { call(start, to_python(std::move(request)), Call(answer)); })) self.close();
  };
  without_gil([&] { return self.run_async(hand_over, options); }).value();
}

/// A copy of an output as it is at this moment.
Message capture(const Replica& self, handle output) {
  Importer importer;
  Message message = output_from(importer, output);
  without_gil([&] { return self.copy_output(message.tensors, importer.stream()); }).value();
  return message;
}

template <void (Call::*Send)(Message, Stream) const>
void send_output(const Call& self, handle output) {
  Importer importer;
  Message message = output_from(importer, output);
  const WithoutGil released;
  (self.*Send)(std::move(message), importer.stream());
}

void bind_call(nb::module_& module) {
  nb::class_<Call>(module, "Call")
      .def("reply", &send_output<&Call::reply>, required("output"))
      .def("yield_", &send_output<&Call::yield>, required("output"))
      .def("finish", &Call::finish, nb::call_guard<WithoutGil>())
      .def(
          "fail",
          [](const Call& self, handle exception) {
            const Error failure = failure_from(exception);
            without_gil([&] { self.fail(failure); });
          },
          nb::arg("exception"))
      .def("wait_for_reader", [](const Call& self) { return to_python(self.wait_for_reader()); })
      .def(
          "on_cancelled",
          [](const Call& self, handle callback) {
            self.wait_cancelled().on_done([shared = share(callback)](const Result<void>& result) {
              if (result) with_gil([&] { notify_program(shared.get(), nb::tuple()); });
            });
          },
          nb::arg("callback"));
}

}  // namespace

void bind_replica(nb::module_& module) {
  bind_call(module);
  nb::class_<Replica>(module, "Replica")
      .def("__init__", &construct_replica)
      .def(
          "run",
          [](Replica& self, handle handler, handle report, bool borrow) {
            run_handler(self, handler, report, {.borrow = borrow});
          },
          nb::arg("handler"), nb::arg("report"), nb::arg("borrow"))
      .def(
          "run_batches",
          [](Replica& self, handle handler, handle report, handle max_batch, handle max_wait,
             bool borrow) {
            run_batch_handler(self, handler, report,
                              {unsigned_from(max_batch, "max_batch"),
                               duration_from(max_wait, "max_wait"), borrow});
          },
          nb::arg("handler"), nb::arg("report"), required("max_batch"), required("max_wait"),
          nb::arg("borrow"))
      .def("run_async", &run_calls, nb::arg("start"), required("concurrency"), nb::arg("borrow"))
      .def("capture", &capture, required("output"))
      .def(
          "status",
          [](const Replica& self) { return to_python(without_gil([&] { return self.status(); })); })
      .def("metrics",
           [](const Replica& self) {
             return to_python(without_gil([&] { return self.metrics(); }));
           })
      .def("http_address", [](const Replica& self) { return to_python(self.http_address()); })
      .def("drain", &Replica::drain, nb::call_guard<WithoutGil>())
      .def("close", &Replica::close, nb::call_guard<WithoutGil>());
}

}  // namespace manyworld::python
