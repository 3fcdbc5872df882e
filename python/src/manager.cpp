// Binds the manager, its acceptors, and start-up from the environment.
#include "manyworld/manager.hpp"

#include <array>

#include "convert.hpp"
#include "manyworld/metrics.hpp"
#include "manyworld/startup.hpp"
#include "module.hpp"
#include "options.hpp"

namespace manyworld::python {
namespace {

using nb::handle;

void deliver(handle on_event, const Event& event) {
  const nb::object converted =
      call(from_package("_types", "Event"), to_python(to_string(event.kind)),
           handle_or_none(event.world), handle_or_none(event.peer),
           event.error ? to_python(*event.error) : nb::none());
  notify_program(on_event, nb::make_tuple(converted));
}

void construct(WorldManager* self, handle on_event, handle log, const nb::dict& keywords) {
  ManagerOptions options = manager_options_from(keywords);
  if (!on_event.is_none()) {
    options.on_event = [callback = share(on_event)](const Event& event) {
      with_gil([&] { deliver(callback.get(), event); });
    };
  }
  options.log = [sink = share(log)](LogLevel level, std::string_view line) {
    constexpr std::array names{"debug", "info", "warning", "error"};
    with_gil([&] { call(sink.get(), names.at(static_cast<std::size_t>(level)), to_python(line)); });
  };
  new (self) WorldManager(std::move(options));
}

World join(WorldManager& self, const nb::dict& keywords) {
  const WorldOptions options = world_options_from(keywords);
  return without_gil([&] { return self.join(options); });
}

Acceptor accept(WorldManager& self, handle pattern, handle size, handle address, handle max_worlds,
                const nb::dict& keywords) {
  const AcceptOptions options{string_from(pattern, "pattern"), int_from(size, "size"),
                              string_from(address, "address"), world_options_from(keywords),
                              unsigned_from(max_worlds, "max_worlds")};
  return without_gil([&] { return self.accept(options); });
}

/// Ctrl-C cuts it short. What was cut off is then given to `log_error`, and otherwise raised.
void close(WorldManager& self, handle timeout, handle log_error) {
  const std::optional<Duration> limit = timeout_from(timeout);
  std::optional<nb::python_error> interruption;
  const auto interrupted = [&] {
    with_gil([&] {
      if (PyErr_CheckSignals() != 0) interruption.emplace();
    });
    return interruption.has_value();
  };
  const Result<void> closed = without_gil([&] { return self.close(limit, interrupted); });
  if (!interruption) return closed.value();
  if (!closed) call(log_error, to_python(closed.error()));
  throw std::move(*interruption);
}

nb::dict from_env(handle init_method, handle rank, handle size, handle name, handle address) {
  StartupOptions given{.name = string_from(name, "name"),
                       .address = string_from(address, "address")};
  if (!init_method.is_none()) given.init_method = string_from(init_method, "init_method");
  if (!rank.is_none()) given.rank = int_from(rank, "rank");
  if (!size.is_none()) given.size = int_from(size, "size");
  const WorldOptions found = options_from_env(given);
  nb::dict options;
  options["name"] = to_python(found.name);
  options["rank"] = found.rank;
  options["size"] = found.size;
  options["address"] = to_python(found.address);
  // Left out when empty, so that the caller can give them beside `**options`.
  const auto add = [&](const char* key, const std::string& value) {
    if (!value.empty()) options[key] = to_python(value);
  };
  add("lookup", found.lookup);
  add("listen_address", found.listen_address);
  add("network_interface", found.network_interface);
  add("job", found.job);
  return options;
}

}  // namespace

void bind_manager(nb::module_& module) {
  nb::class_<Acceptor> acceptor(module, "Acceptor");
  acceptor.def_prop_ro("address", [](const Acceptor& self) { return to_python(self.address()); });
  bind_closing(acceptor);

  nb::class_<WorldManager>(module, "Manager")
      .def("__init__", &construct, required("on_event"), required("log"), nb::arg("options"))
      .def("join", &join, nb::arg("options"))
      .def("accept", &accept, required("pattern"), required("size"), required("address"),
           required("max_worlds"), nb::arg("options"))
      .def(
          "find",
          [](const WorldManager& self, handle name) {
            return handle_or_none(self.find(string_from(name, "name")));
          },
          required("name"))
      .def("inbox", &WorldManager::inbox)
      .def("make_inbox", &WorldManager::make_inbox)
      .def("status",
           [](const WorldManager& self) {
             return to_python(without_gil([&] { return self.status(); }));
           })
      .def("metrics",
           [](const WorldManager& self) {
             return to_python(without_gil([&] { return to_prometheus(self.status()); }));
           })
      .def("close", &close, or_none("timeout"), required("log_error"));

  module.def("options_from_env", &from_env, or_none("init_method"), nb::kw_only(), or_none("rank"),
             or_none("size"), required("name") = "default", required("address") = "");
  module.def("local_rank_from_env", [] {
    const std::optional<int> rank = local_rank_from_env();
    return rank ? nb::cast(*rank) : nb::none();
  });
}

}  // namespace manyworld::python
