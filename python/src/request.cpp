// What a handler is given and what it returns, between C++ and Python.
#include "request.hpp"

#include <array>

#include "convert.hpp"
#include "module.hpp"

namespace manyworld::python {
namespace {

/// The GIL guards it. Its objects are made when they are first asked for.
struct PythonRequest : Request {
  explicit PythonRequest(Request request) : Request(std::move(request)) {}

  nb::object decoded_params;
  nb::object state_dict;
};

/// A handler may put a request into its own state, and only the garbage collector can free that.
int traverse_request(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  const PythonRequest* request = nb::inst_ptr<PythonRequest>(self);
  Py_VISIT(request->decoded_params.ptr());
  Py_VISIT(request->state_dict.ptr());
  return 0;
}

int clear_request(PyObject* self) {
  if (!nb::inst_ready(self)) return 0;
  auto* request = nb::inst_ptr<PythonRequest>(self);
  request->decoded_params = {};
  request->state_dict = {};
  return 0;
}

nb::object dict_in(std::any& state) {
  if (!state.has_value()) state = share(nb::dict());
  return nb::borrow(std::any_cast<const SharedObject&>(state).get());
}

nb::object state_of(PythonRequest& self) {
  if (!self.state_dict.is_valid()) self.state_dict = nb::dict();
  return self.state_dict;
}

nb::object params_of(PythonRequest& self) {
  if (self.decoded_params.is_valid()) return self.decoded_params;
  nb::object decoded = nb::dict();
  if (self.params != "{}") {
    decoded = call(from_package("serving._params", "decode"), to_python(self.params));
  }
  // Another thread may have decoded them meanwhile.
  if (!self.decoded_params.is_valid()) self.decoded_params = std::move(decoded);
  return self.decoded_params;
}

nb::object deadline_of(const PythonRequest& self) {
  // `time.monotonic` and steady_clock both read CLOCK_MONOTONIC.
  return self.deadline ? to_python(self.deadline->time_since_epoch()) : nb::none();
}

nb::list delivered_of(const PythonRequest& self) {
  nb::list outputs;
  for (const Message& each : self.delivered) outputs.append(Message(each));
  return outputs;
}

bool is_reply(nb::handle output) {
  static nb::handle reply_type;  // The GIL guards it, and it is never released.
  if (!reply_type.is_valid()) reply_type = from_package("serving._handlers", "Reply").release();
  return PyType_IsSubtype(Py_TYPE(output.ptr()),
                          reinterpret_cast<PyTypeObject*>(reply_type.ptr())) != 0;
}

}  // namespace

nb::object to_python(Request request) {
  const std::shared_ptr<std::any> state = std::move(request.state);
  PythonRequest wrapped(std::move(request));
  // A state that nobody else holds ends with this request, so its dict can wait until it is used.
  if (state.use_count() > 1) wrapped.state_dict = dict_in(*state);
  return nb::cast(std::move(wrapped), nb::rv_policy::move);
}

nb::list to_python(std::vector<Request> requests) {
  nb::list list;
  for (Request& each : requests) list.append(to_python(std::move(each)));
  return list;
}

Message message_from(Importer& importer, nb::handle tensors, nb::handle tag, nb::handle metadata) {
  Message message = importer.named(tensors, "tensors");
  message.tag = unsigned_from(tag, "tag");
  message.metadata = bytes_from(metadata, "metadata");
  return message;
}

Message output_from(Importer& importer, nb::handle output) {
  if (output.is_none()) return {};
  if (nb::isinstance<Message>(output)) {
    Message message = nb::cast<const Message&>(output);
    for (const Tensor& each : message.tensors) importer.note(each);
    return message;
  }
  if (!is_reply(output)) return importer.named(output, "tensors");
  return message_from(importer, output.attr("tensors"), output.attr("tag"),
                      output.attr("metadata"));
}

void bind_request(nb::module_& module) {
  static const std::array<PyType_Slot, 3> slots{
      {{Py_tp_traverse, reinterpret_cast<void*>(&traverse_request)},
       {Py_tp_clear, reinterpret_cast<void*>(&clear_request)},
       {0, nullptr}}};
  nb::class_<PythonRequest, Message>(module, "Request", nb::type_slots(slots.data()))
      .def_prop_ro("params", &params_of)
      .def_prop_ro("id", [](const PythonRequest& self) { return self.id; })
      .def_prop_ro("attempt", [](const PythonRequest& self) { return self.attempt; })
      .def_prop_ro("deadline", &deadline_of)
      .def_prop_ro("cancelled", [](const PythonRequest& self) { return self.cancelled(); })
      .def_prop_ro("state", &state_of)
      .def_prop_ro("replaying", [](const PythonRequest& self) { return self.replaying; })
      .def_prop_ro("delivered", &delivered_of);
}

}  // namespace manyworld::python
