// Binds Message.
#include "manyworld/message.hpp"

#include <algorithm>

#include "convert.hpp"
#include "module.hpp"

namespace manyworld::python {
namespace {

Tensor tensor_named(const Message& self, nb::handle name) {
  if (!PyUnicode_Check(name.ptr())) {
    raise(PyExc_TypeError, std::string("a tensor's name is a str, not ") + type_name_of(name) +
                               "; for a position use .tensors");
  }
  try {
    return self[string_from(name, "name")];
  } catch (const Exception& missing) {
    raise(PyExc_KeyError, missing.error().cause);
  }
}

bool has_name(const Message& self, nb::handle name) {
  return PyUnicode_Check(name.ptr()) &&
         std::ranges::find(self.names, string_from(name, "name")) != self.names.end();
}

nb::str message_repr(nb::pointer_and_handle<Message> self) {
  const Message& message = *self.p;
  std::string text = "<manyworld." + string_from(self.h.type().attr("__name__"), "name");
  if (message.from) {
    text += " from rank " + std::to_string(message.from.rank()) + " of " +
            quoted(message.from.world_name());
  }
  text += ", tag " + std::to_string(message.tag);
  for (std::size_t index = 0; index < message.tensors.size(); ++index) {
    text += index < message.names.size() ? ", " + quoted(message.names[index]) + ": " : ", ";
    text += to_string(message.tensors[index].spec());
  }
  return to_python(text + ">");
}

}  // namespace

void bind_message(nb::module_& module) {
  nb::class_<Message> message(module, "Message");
  message
      .def_prop_ro("tensors",
                   [](const Message& self) {
                     nb::list tensors;
                     for (const Tensor& each : self.tensors) tensors.append(Tensor(each));
                     return tensors;
                   })
      .def_prop_ro("tensor",
                   [](const Message& self) {
                     if (self.tensors.size() == 1) return self.tensors.front();
                     raise(PyExc_ValueError, "the message has " +
                                                 std::to_string(self.tensors.size()) +
                                                 " tensors; use .tensors");
                   })
      .def_prop_ro("names",
                   [](const Message& self) {
                     nb::list names;
                     for (const std::string& each : self.names) names.append(to_python(each));
                     return names;
                   })
      .def_ro("tag", &Message::tag)
      .def_prop_ro(
          "metadata",
          [](const Message& self) { return nb::bytes(self.metadata.data(), self.metadata.size()); })
      .def_prop_ro("sender", [](const Message& self) { return handle_or_none(self.from); })
      .def("__getitem__", &tensor_named, required("name"))
      .def("__contains__", &has_name, required("name"))
      .def("__repr__", &message_repr);
  // Otherwise Python would iterate by calling `__getitem__` with 0, 1 and so on.
  message.attr("__iter__") = nb::none();
}

}  // namespace manyworld::python
