// Binds World, Peer and Inbox: the messages of a world.
#include "manyworld/world.hpp"

#include "convert.hpp"
#include "manyworld/inbox.hpp"
#include "module.hpp"
#include "tensors.hpp"
#include "work.hpp"

namespace manyworld::python {
namespace {

using nb::handle;

std::optional<Tag> tag_from(handle tag) {
  return tag.is_none() ? any_tag : unsigned_from(tag, "tag");
}

/// A rank of a world, with the operations of a Peer.
struct Rank {
  const World& world;
  int rank;

  [[nodiscard]] auto send(const TensorList& tensors, const SendOptions& options) const {
    return world.send(tensors, rank, options);
  }
  [[nodiscard]] auto recv(const RecvOptions& options) const { return world.recv(rank, options); }
  [[nodiscard]] auto recv_into(const TensorList& buffers, const RecvOptions& options) const {
    return world.recv_into(buffers, rank, options);
  }
};

template <class Target>
nb::object send(const Target& target, handle tensors, handle tag, handle metadata, handle timeout,
                handle stream, handle borrow) {
  Importer importer(stream);
  const std::vector<Tensor> payload = importer.payload(tensors, "tensors", Use::read);
  const SendOptions options{unsigned_from(tag, "tag"), bytes_from(metadata, "metadata"),
                            timeout_from(timeout), importer.stream(), bool_from(borrow, "borrow")};
  return to_python(without_gil([&] { return target.send(payload, options); }, importer.heavy()),
                   LateCancel::keep, importer.heavy() && !options.borrow);
}

template <class Target>
nb::object recv(const Target& target, handle tag, handle timeout, handle allocator) {
  return to_python(
      target.recv({tag_from(tag), timeout_from(timeout), allocator_from(allocator, "allocator")}));
}

template <class Target>
nb::object recv_into(const Target& target, handle buffers, handle tag, handle timeout,
                     handle stream) {
  Importer importer(stream);
  const std::vector<Tensor> places = importer.payload(buffers, "buffers", Use::write);
  const RecvOptions options{tag_from(tag), timeout_from(timeout), {}, importer.stream()};
  return to_python(without_gil([&] { return target.recv_into(places, options); }, importer.heavy()),
                   LateCancel::finish, true);
}

/// Handles compare by what they refer to.
template <class T, class Hash>
void bind_identity(nb::class_<T>& bound, Hash hash) {
  bound.def(
      "__eq__", [](const T& self, const T& other) { return self == other; }, nb::is_operator());
  bound.def("__hash__", hash);
}

void bind_peer(nb::module_& module) {
  nb::class_<Peer> peer(module, "Peer");
  bind_identity(peer, [](const Peer& self) { return std::hash<Peer>()(self); });
  peer.def("send", &send<Peer>, required("tensors"), nb::kw_only(), required("tag") = 0,
           required("metadata") = nb::bytes(""), or_none("timeout"), or_none("stream"),
           required("borrow") = false)
      .def("recv", &recv<Peer>, nb::kw_only(), required("tag") = 0, or_none("timeout"),
           or_none("allocator"))
      .def("recv_into", &recv_into<Peer>, required("buffers"), nb::kw_only(), required("tag") = 0,
           or_none("timeout"), or_none("stream"))
      .def(
          "discard",
          [](const Peer& self, handle tag) { return self.discard(unsigned_from(tag, "tag")); },
          required("tag"))
      .def(
          "evict",
          [](const Peer& self, handle reason) {
            self.evict(string_from(reason, "reason")).value();
          },
          required("reason") = "")
      .def_prop_ro("rank", &Peer::rank)
      .def_prop_ro("world_name", [](const Peer& self) { return to_python(self.world_name()); })
      .def_prop_ro("incarnation", &Peer::incarnation)
      .def_prop_ro("pid", &Peer::pid)
      .def_prop_ro("connected", &Peer::connected)
      .def("__repr__", [](const Peer& self) {
        return to_python("<manyworld.Peer rank " + std::to_string(self.rank()) + " of " +
                         quoted(self.world_name()) + ", pid " + std::to_string(self.pid()) + ">");
      });
}

void bind_inbox(nb::module_& module) {
  nb::class_<Inbox> inbox(module, "Inbox");
  // An Inbox shows nothing to hash, and a program has few.
  bind_identity(inbox, [](const Inbox&) { return 0; });
  inbox.def(
      "recv_any",
      [](const Inbox& self, handle timeout) {
        return to_python(self.recv_any({timeout_from(timeout)}));
      },
      nb::kw_only(), or_none("timeout"));
  bind_closing(inbox);
}

void bind_messages(nb::class_<World>& world) {
  world
      .def(
          "send",
          [](const World& self, handle tensors, handle dst, handle tag, handle metadata,
             handle timeout, handle stream, handle borrow) {
            return send(Rank{self, int_from(dst, "dst")}, tensors, tag, metadata, timeout, stream,
                        borrow);
          },
          required("tensors"), required("dst"), nb::kw_only(), required("tag") = 0,
          required("metadata") = nb::bytes(""), or_none("timeout"), or_none("stream"),
          required("borrow") = false)
      .def(
          "recv",
          [](const World& self, handle src, handle tag, handle timeout, handle allocator) {
            return recv(Rank{self, int_from(src, "src")}, tag, timeout, allocator);
          },
          required("src"), nb::kw_only(), required("tag") = 0, or_none("timeout"),
          or_none("allocator"))
      .def(
          "recv_into",
          [](const World& self, handle buffers, handle src, handle tag, handle timeout,
             handle stream) {
            return recv_into(Rank{self, int_from(src, "src")}, buffers, tag, timeout, stream);
          },
          required("buffers"), required("src"), nb::kw_only(), required("tag") = 0,
          or_none("timeout"), or_none("stream"))
      .def(
          "discard",
          [](const World& self, handle src, handle tag) {
            return self.discard(int_from(src, "src"), unsigned_from(tag, "tag"));
          },
          required("src"), required("tag"));
}

void bind_membership(nb::class_<World>& world) {
  world.def_prop_ro("name", [](const World& self) { return to_python(self.name()); })
      .def_prop_ro("rank", &World::rank)
      .def_prop_ro("size", &World::size)
      .def_prop_ro("address", [](const World& self) { return to_python(self.address()); })
      .def(
          "wait_ready",
          [](const World& self, handle timeout) {
            return to_python(self.wait_ready({timeout_from(timeout)}));
          },
          nb::kw_only(), or_none("timeout"))
      .def(
          "wait_connected",
          [](const World& self, handle rank, handle timeout) {
            return to_python(self.wait_connected(int_from(rank, "rank"), {timeout_from(timeout)}));
          },
          required("rank"), nb::kw_only(), or_none("timeout"))
      .def(
          "peer",
          [](const World& self, handle rank) {
            return handle_or_none(self.peer(int_from(rank, "rank")));
          },
          required("rank"))
      .def(
          "evict",
          [](const World& self, handle rank, handle reason) {
            self.evict(int_from(rank, "rank"), string_from(reason, "reason")).value();
          },
          required("rank"), required("reason") = "")
      .def(
          "leave",
          [](const World& self, handle timeout) {
            return to_python(self.leave({timeout_from(timeout)}));
          },
          nb::kw_only(), or_none("timeout"))
      .def("status",
           [](const World& self) { return to_python(without_gil([&] { return self.status(); })); })
      .def("__enter__", [](nb::object self) { return self; })
      .def("__exit__",
           [](handle self, const nb::args& exception) {
             call(from_package("_leaving", "exit_world"), self, exception);
           })
      .def("__aenter__",
           [](handle self) { return call(from_package("_leaving", "enter_world_async"), self); })
      .def("__aexit__",
           [](handle self, const nb::args& exception) {
             return call(from_package("_leaving", "exit_world_async"), self, exception);
           })
      .def("__repr__", [](const World& self) {
        return to_python("<manyworld.World " + quoted(self.name()) + ", rank " +
                         std::to_string(self.rank()) + " of " + std::to_string(self.size()) + ">");
      });
}

}  // namespace

void bind_world(nb::module_& module) {
  bind_peer(module);
  bind_inbox(module);
  nb::class_<World> world(module, "World");
  bind_identity(world, [](const World& self) { return std::hash<std::string>()(self.name()); });
  bind_membership(world);
  bind_messages(world);
  bind_collectives(world);
}

}  // namespace manyworld::python
