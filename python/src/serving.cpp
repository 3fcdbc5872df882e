// Binds Pool and Replica. manyworld/serving.py gives them their Python form.
#include "manyworld/serving.hpp"

#include <exception>

#include "convert.hpp"
#include "manyworld/metrics.hpp"
#include "module.hpp"
#include "options.hpp"
#include "tensors.hpp"
#include "work.hpp"

namespace manyworld::python {
namespace {

using nb::handle;

ManagerOptions logging_to(handle log, const nb::dict& keywords) {
  ManagerOptions options = manager_options_from(keywords);
  options.log = [sink = share(log)](LogLevel level, std::string_view line) {
    with_gil([&] { call(sink.get(), static_cast<int>(level), to_python(line)); });
  };
  return options;
}

Message message_from(Importer& importer, handle tensors, handle tag, handle metadata) {
  return {importer.many(tensors, "tensors", Use::read), unsigned_from(tag, "tag"),
          bytes_from(metadata, "metadata")};
}

void construct_pool(Pool* self, const nb::dict& own, const nb::dict& world, handle log,
                    const nb::dict& manager) {
  PoolOptions options{string_from(own["address"], "address"),
                      int_from(own["stages"], "stages"),
                      unsigned_from(own["max_in_flight"], "max_in_flight"),
                      unsigned_from(own["max_queued"], "max_queued"),
                      int_from(own["max_attempts"], "max_attempts"),
                      duration_from(own["handler_timeout"], "handler_timeout"),
                      world_options_from(world),
                      logging_to(log, manager)};
  const WithoutGil released;
  new (self) Pool(std::move(options));
}

nb::object submit(Pool& self, handle tensors, handle tag, handle metadata, handle timeout,
                  handle retry, handle stream, handle borrow) {
  Importer importer(stream);
  Message request = message_from(importer, tensors, tag, metadata);
  const RequestOptions options{timeout_from(timeout), bool_from(retry, "retry"), importer.stream(),
                               bool_from(borrow, "borrow")};
  Work<Message> work;
  {
    const WithoutGil released(importer.heavy());
    work = self.submit(std::move(request), options);
  }
  return to_python(std::move(work));
}

nb::tuple status(const Pool& self) {
  const PoolStatus now = without_gil([&] { return self.status(); });
  nb::list replicas;
  for (const ReplicaStatus& each : now.replicas) {
    replicas.append(nb::make_tuple(to_python(each.name), each.stage, each.pid, each.load,
                                   each.served, each.links, each.draining, each.failed, each.out));
  }
  return nb::make_tuple(replicas, now.queued, now.in_flight, now.retries, now.replicas_lost,
                        now.handler_failures, now.unread_errors);
}

void construct_replica(Replica* self, handle address, handle stage, handle name, handle on_evicted,
                       const nb::dict& world, handle log, const nb::dict& manager) {
  ReplicaOptions options{.address = string_from(address, "address"),
                         .stage = int_from(stage, "stage"),
                         .world = world_options_from(world),
                         .manager = logging_to(log, manager),
                         .name = name.is_none() ? "" : string_from(name, "name")};
  if (!on_evicted.is_none()) {
    options.on_evicted = [callback = share(on_evicted)](const Error& error) {
      with_gil([&] { call(callback.get(), to_python(error)); });
    };
  }
  const WithoutGil released;
  new (self) Replica(std::move(options));
}

/// An output and its stream, as they are on this thread and at this moment.
nb::tuple capture(const Replica& self, handle tensors, handle tag, handle metadata, bool borrow) {
  Importer importer;
  Message output = message_from(importer, tensors, tag, metadata);
  if (!borrow) {
    const WithoutGil released(importer.heavy());
    self.copy_output(output.tensors, importer.stream()).value();
  }
  return nb::make_tuple(std::move(output),
                        reinterpret_cast<std::uintptr_t>(importer.stream().handle));
}

/// `handler` returns the tensors, the tag, the metadata and the stream.
void run(Replica& self, handle handler, bool borrow) {
  std::exception_ptr interruption;
  const Handler handle_one = [&](Message input) {
    std::optional<Message> output;
    with_gil([&] {
      try {
        const nb::object reply = call_program(handler, nb::make_tuple(std::move(input)));
        Importer importer(reply[3]);
        output = message_from(importer, reply[0], reply[1], reply[2]);
        self.use_stream(importer.stream());
      } catch (const nb::python_error& error) {
        if (!error.matches(PyExc_KeyboardInterrupt) && !error.matches(PyExc_SystemExit)) throw;
        interruption = std::current_exception();
      }
    });
    // Ctrl-C or an exit is no fault of the request, which another replica should get.
    if (!output) self.close();
    return std::move(output).value_or(Message());
  };
  wait_interruptibly(
      [&](Duration slice) { return !self.run_for(handle_one, slice, {.borrow = borrow}).value(); });
  if (interruption) std::rethrow_exception(interruption);
}

}  // namespace

void bind_serving(nb::module_& module) {
  using Released = nb::call_guard<WithoutGil>;
  nb::class_<Pool>(module, "Pool")
      .def("__init__", &construct_pool)
      .def("submit", &submit, required("tensors"), required("tag"), required("metadata"),
           required("timeout"), required("retry"), required("stream"), required("borrow"))
      .def(
          "wait",
          [](Pool& self, bool for_room, handle timeout) {
            const WaitOptions options{timeout_from(timeout)};
            return to_python(for_room ? self.wait_for_room(options) : self.wait_ready(options));
          },
          nb::arg("for_room"), required("timeout"))
      .def("status", &status)
      .def("metrics",
           [](const Pool& self) {
             return to_python(without_gil([&] { return to_prometheus(self.manager().status()); }));
           })
      .def("address", [](const Pool& self) { return to_python(self.address()); })
      .def(
          "begin_close",
          [](Pool& self, handle timeout) {
            const std::optional<Duration> limit = timeout_from(timeout);
            return to_python(without_gil([&] { return self.begin_close(limit); }));
          },
          required("timeout"))
      .def(
          "close",
          [](Pool& self, handle timeout) {
            const std::optional<Duration> limit = timeout_from(timeout);
            without_gil([&] { return self.close(limit); }).value();
          },
          required("timeout"));

  nb::class_<Replica>(module, "Replica")
      .def("__init__", &construct_replica, required("address"), required("stage"), required("name"),
           required("on_evicted"), nb::arg("world"), nb::arg("log"), nb::arg("manager"))
      .def("run", &run, nb::arg("handler"), nb::arg("borrow"))
      .def("capture", &capture, required("tensors"), required("tag"), required("metadata"),
           nb::arg("borrow"))
      .def("drain", &Replica::drain, Released())
      .def("close", &Replica::close, Released());
}

}  // namespace manyworld::python
