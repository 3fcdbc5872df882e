// Binds Pool, Conversation and Generation. manyworld/serving/ gives them their Python form.
#include "manyworld/serving/pool.hpp"

#include "convert.hpp"
#include "module.hpp"
#include "options.hpp"
#include "request.hpp"
#include "work.hpp"

namespace manyworld::python {
namespace {

using nb::handle;

/// The arguments that requests, steps and generations have in common.
struct Submission {
  Submission(handle tensors, handle params, handle tag, handle metadata, handle timeout,
             handle retry, handle stream) {
    Importer importer(stream);
    message = message_from(importer, tensors, tag, metadata);
    options.timeout = timeout_from(timeout);
    options.retry = bool_from(retry, "retry");
    options.stream = importer.stream();
    if (!params.is_none()) {
      options.params =
          bytes_from(call(from_package("serving._params", "encode"), params), "params");
    }
    heavy = importer.heavy();
  }

  Message message;
  RequestOptions options;
  bool heavy = false;
};

/// The GIL guards `ended_`.
class PythonGeneration {
 public:
  explicit PythonGeneration(Generation generation) : generation_(std::move(generation)) {}

  /// The next output, or None after the last.
  nb::object next() {
    for (;;) {
      if (nb::object output = try_next(); ended_ || !output.is_none()) return output;
      const Work<void> ready = generation_.wait_next();
      wait_interruptibly([&](Duration slice) { return ready.wait_for(slice); });
    }
  }

  /// As `next`, but also None where that would block.
  nb::object try_next() {
    std::optional<Result<std::optional<Message>>> next = generation_.try_next();
    if (!next) return nb::none();
    if (*next && next->value()) return nb::cast(std::move(*next->value()), nb::rv_policy::move);
    ended_ = true;
    next->value();
    return nb::none();
  }

  nb::object wait_next() { return to_python(generation_.wait_next()); }
  [[nodiscard]] bool ended() const { return ended_; }
  void cancel() { generation_.cancel(); }

 private:
  Generation generation_;
  bool ended_ = false;
};

void construct_pool(Pool* self, const nb::dict& own, const nb::dict& world, handle log,
                    const nb::dict& manager) {
  PoolOptions options{.address = string_from(own["address"], "address"),
                      .stages = int_from(own["stages"], "stages"),
                      .max_in_flight = unsigned_from(own["max_in_flight"], "max_in_flight"),
                      .max_queued = unsigned_from(own["max_queued"], "max_queued"),
                      .max_attempts = int_from(own["max_attempts"], "max_attempts"),
                      .handler_timeout = duration_from(own["handler_timeout"], "handler_timeout"),
                      .world = world_options_from(world),
                      .manager = manager_options_from(manager, log),
                      .idle_timeout = duration_from(own["idle_timeout"], "idle_timeout"),
                      .max_generations = unsigned_from(own["max_generations"], "max_generations"),
                      .http = string_or_empty(own["http"], "http")};
  const WithoutGil released;
  new (self) Pool(std::move(options));
}

nb::object submit_request(Pool& self, handle tensors, handle params, handle tag, handle metadata,
                          handle timeout, handle retry, handle stream, handle model,
                          handle borrow) {
  Submission given(tensors, params, tag, metadata, timeout, retry, stream);
  given.options.model = string_from(model, "model");
  given.options.borrow = bool_from(borrow, "borrow");
  return to_python(without_gil([&] { return self.submit(std::move(given.message), given.options); },
                               given.heavy));
}

nb::object submit_step(Conversation& self, handle tensors, handle params, handle tag,
                       handle metadata, handle timeout, handle retry, handle stream) {
  Submission given(tensors, params, tag, metadata, timeout, retry, stream);
  // A step that has succeeded is part of the state, so an `await` must not report it as cancelled.
  return to_python(without_gil([&] { return self.submit(std::move(given.message), given.options); },
                               given.heavy),
                   LateCancel::finish);
}

PythonGeneration generate(Pool& self, handle tensors, handle params, handle tag, handle metadata,
                          handle timeout, handle retry, handle stream, handle model,
                          handle max_unread, handle max_delivered_bytes) {
  Submission given(tensors, params, tag, metadata, timeout, retry, stream);
  given.options.model = string_from(model, "model");
  const GenerationLimits limits{unsigned_from(max_unread, "max_unread"),
                                unsigned_from(max_delivered_bytes, "max_delivered_bytes")};
  return PythonGeneration(without_gil(
      [&] { return self.generate(std::move(given.message), given.options, limits); }, given.heavy));
}

Message compact_with(handle function, std::vector<Request> inputs) {
  Message merged;
  Stream stream;
  const bool ran = with_gil([&] {
    Importer importer;
    const nb::object returned = call(function, to_python(std::move(inputs)));
    if (returned.is_none()) wrong_type("compact's result", "the merged input", returned);
    merged = output_from(importer, returned);
    stream = importer.stream();
  });
  if (!ran) throw std::runtime_error("Python is exiting");
  // The pool copies the result too, but does not know which stream to wait for.
  for (Tensor& each : merged.tensors) {
    if (each.device().type != DeviceType::cpu) each = each.to(each.device(), stream);
  }
  return merged;
}

Conversation open_conversation(Pool& self, handle model, handle replay, handle max_replay_bytes,
                               handle compact) {
  ConversationOptions options{string_from(model, "model"), bool_from(replay, "replay"),
                              unsigned_from(max_replay_bytes, "max_replay_bytes")};
  if (!compact.is_none()) {
    if (PyCallable_Check(compact.ptr()) == 0) wrong_type("compact", "callable", compact);
    options.compact = [function = share(compact)](std::vector<Request> inputs) {
      return compact_with(function.get(), std::move(inputs));
    };
  }
  return self.conversation(std::move(options));
}

nb::object wait_for_model(Pool& self, handle model, handle timeout) {
  const WaitOptions options{timeout_from(timeout)};
  return to_python(model.is_none() ? self.wait_ready(options)
                                   : self.wait_ready(string_from(model, "model"), options));
}

/// Binds a function whose first arguments are those of a Submission.
template <class T, class Function, class... More>
void def_submitting(nb::class_<T>& bound, const char* name, Function function, More... more) {
  bound.def(name, function, required("tensors"), required("params"), required("tag"),
            required("metadata"), required("timeout"), required("retry"), required("stream"),
            more...);
}

}  // namespace

void bind_pool(nb::module_& module) {
  nb::class_<PythonGeneration>(module, "Generation")
      .def("next", &PythonGeneration::next)
      .def("try_next", &PythonGeneration::try_next)
      .def("wait_next", &PythonGeneration::wait_next)
      .def("ended", &PythonGeneration::ended)
      .def("cancel", &PythonGeneration::cancel, nb::call_guard<WithoutGil>());

  nb::class_<Conversation> conversation(module, "Conversation");
  def_submitting(conversation, "submit", &submit_step);
  conversation.def("close", &Conversation::close, nb::call_guard<WithoutGil>());

  nb::class_<Pool> pool(module, "Pool");
  def_submitting(pool, "submit", &submit_request, required("model"), required("borrow"));
  def_submitting(pool, "generate", &generate, required("model"), required("max_unread"),
                 required("max_delivered_bytes"));
  pool.def("__init__", &construct_pool)
      .def("conversation", &open_conversation, required("model"), required("replay"),
           required("max_replay_bytes"), required("compact"))
      .def("wait_ready", &wait_for_model, required("model"), required("timeout"))
      .def(
          "wait_for_room",
          [](Pool& self, handle timeout) {
            return to_python(self.wait_for_room({timeout_from(timeout)}));
          },
          required("timeout"))
      .def(
          "drain",
          [](Pool& self, handle timeout) {
            const WaitOptions options{timeout_from(timeout)};
            return to_python(without_gil([&] { return self.drain(options); }));
          },
          required("timeout"))
      .def("status",
           [](const Pool& self) { return to_python(without_gil([&] { return self.status(); })); })
      .def("metrics",
           [](const Pool& self) { return to_python(without_gil([&] { return self.metrics(); })); })
      .def("address", [](const Pool& self) { return to_python(self.address()); })
      .def("http_address", [](const Pool& self) { return to_python(self.http_address()); })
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
}

}  // namespace manyworld::python
