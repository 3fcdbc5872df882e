// Option structs from Python's keywords.
#include "options.hpp"

#include "convert.hpp"
#include "tensors.hpp"

namespace manyworld::python {
namespace {

Backend backend_from(nb::handle value, const char* name) {
  return parse_backend(string_from(value, name));
}

Inbox inbox_from(nb::handle value, const char* name) {
  if (!nb::isinstance<Inbox>(value)) wrong_type(name, "an Inbox", value);
  return nb::cast<Inbox>(value);
}

/// Hands out each keyword once, and finds those that nobody asked for.
class Keywords {
 public:
  explicit Keywords(const nb::dict& given) : left_(nb::steal<nb::dict>(PyDict_Copy(given.ptr()))) {}

  template <class Field, class Convert>
  void read(const char* name, Field& field, Convert convert) {
    if (const nb::object value = take(name); !value.is_none()) field = convert(value, name);
  }

  void finish() const {
    if (left_.size() == 0) return;
    raise(PyExc_TypeError, std::string("there is no option ") + nb::repr(left_.keys()[0]).c_str());
  }

 private:
  nb::object take(const char* name) { return left_.attr("pop")(name, nb::none()); }

  nb::dict left_;
};

}  // namespace

WorldOptions world_options_from(const nb::dict& keywords) {
  Keywords given(keywords);
  WorldOptions options;
  given.read("name", options.name, string_from);
  given.read("rank", options.rank, int_from);
  given.read("size", options.size, int_from);
  given.read("address", options.address, string_from);
  given.read("backend", options.backend, backend_from);
  given.read("timeout", options.timeout, duration_from);
  given.read("inline_limit", options.inline_limit, unsigned_from);
  given.read("listen_address", options.listen_address, string_from);
  given.read("advertise_address", options.advertise_address, string_from);
  given.read("shared_memory", options.shared_memory, bool_from);
  given.read("socket_directory", options.socket_directory, path_from);
  given.read("inbox", options.inbox, inbox_from);
  given.read("allocator", options.allocator, allocator_from);
  given.read("window", options.window, unsigned_from);
  given.read("max_pending_sends", options.max_pending_sends, unsigned_from);
  given.read("max_pending_receives", options.max_pending_receives, unsigned_from);
  given.read("prefetch_limit", options.prefetch_limit, unsigned_from);
  given.read("pool_limit", options.pool_limit, unsigned_from);
  given.read("transfer_timeout", options.transfer_timeout, duration_from);
  given.read("device", options.device, device_from);
  given.read("connect_early", options.connect_early, bool_from);
  given.read("lookup", options.lookup, string_from);
  given.read("network_interface", options.network_interface, string_from);
  given.read("max_message_bytes", options.max_message_bytes, unsigned_from);
  given.read("max_tensors", options.max_tensors, unsigned_from);
  given.read("max_dimensions", options.max_dimensions, unsigned_from);
  given.read("max_metadata_bytes", options.max_metadata_bytes, unsigned_from);
  given.read("job", options.job, string_from);
  given.read("fence_recorded_streams_only", options.fence_recorded_streams_only, bool_from);
  given.read("nccl_message_max_ctas", options.nccl_message_max_ctas, int_from);
  given.read("nccl_collective_max_ctas", options.nccl_collective_max_ctas, int_from);
  given.finish();
  return options;
}

ManagerOptions manager_options_from(const nb::dict& keywords) {
  Keywords given(keywords);
  ManagerOptions options;
  bool debug = false;
  given.read("debug", debug, bool_from);
  options.log_level = debug ? LogLevel::debug : LogLevel::info;
  given.read("token", options.token, bytes_from);
  given.read("token_file", options.token_file, path_from);
  given.read("allow_strangers", options.allow_strangers, bool_from);
  given.read("encrypt", options.encrypt, bool_from);
  given.read("max_name_bytes", options.max_name_bytes, unsigned_from);
  given.read("max_handshakes", options.max_handshakes, unsigned_from);
  given.read("memory_limit", options.memory_limit, unsigned_from);
  given.read("max_callback_threads", options.max_callback_threads, unsigned_from);
  given.read("descriptor_reserve", options.descriptor_reserve, unsigned_from);
  given.finish();
  return options;
}

ManagerOptions manager_options_from(const nb::dict& keywords, nb::handle log) {
  ManagerOptions options = manager_options_from(keywords);
  options.log = [sink = share(log)](LogLevel level, std::string_view line) {
    with_gil([&] { call(sink.get(), static_cast<int>(level), to_python(line)); });
  };
  return options;
}

}  // namespace manyworld::python
