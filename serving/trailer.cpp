// A trailer's bytes: its fields, their size, and a magic number.
#include "trailer.hpp"

#include "fields.hpp"
#include "manyworld/detail/wake_up.hpp"
#include "manyworld/error.hpp"

namespace manyworld::serving {
namespace {

/// "mwserve3". The digit is the version.
constexpr std::uint64_t magic = 0x336576726573776d;

/// `Codec` is a FieldWriter with const arguments, or a FieldReader.
template <class Codec, class AnyTrailer, class AnyMessage>
void code_trailer(Codec& codec, AnyTrailer& trailer, AnyMessage& message) {
  using Kind = Trailer::Kind;
  codec(trailer.kind, trailer.id, trailer.number, trailer.ids, trailer.timing.handler_time,
        trailer.timing.batch_size, message.tag, message.names);
  if (trailer.kind == Kind::run || trailer.kind == Kind::recalled) {
    auto& run = trailer.run;
    codec(run.request, run.attempt, run.state, run.step, run.replaying, run.unbatched, run.allowed,
          run.time_left, run.params, run.delivered);
  } else if (trailer.kind == Kind::ready) {
    auto& traits = trailer.traits;
    codec(traits.stage, traits.model, traits.version, traits.parallel, traits.concurrent,
          traits.resumable, traits.max_conversations);
  } else if (trailer.kind == Kind::welcome) {
    codec(trailer.handler_timeout);
  }
}

}  // namespace

Work<void> send(const Peer& to, const Trailer& trailer, const Message& message, Stream stream) {
  FieldWriter writer;
  writer.bytes.reserve(message.metadata.size() + trailer.run.params.size() + 192);
  writer.bytes = message.metadata;
  code_trailer(writer, trailer, message);
  writer(message.metadata.size(), magic);
  const SendOptions options{.metadata = std::move(writer.bytes), .stream = stream};
  if (writer.tensors.empty()) return to.send(message.tensors, options);
  writer.tensors.insert(writer.tensors.end(), message.tensors.begin(), message.tensors.end());
  return to.send(writer.tensors, options);
}

void tell(const Peer& to, const Trailer& trailer, std::string text) {
  if (!to) return;
  const Message message{.metadata = std::move(text)};
  // Not detached, since one that is lost with its session is nothing to warn of.
  Work<void> sent = send(to, trailer, message);
  if (!sent.done()) return detail::wake_on_done(sent, [](const Result<void>&) {});
  // The other side must not miss one. If a detached send is refused too, it ends the session.
  const Result<void> result = sent.wait();
  if (!result && !is_loss(result.error())) send(to, trailer, message).detach();
}

void leave_quietly(const World& world, Duration timeout) {
  world.leave({.timeout = timeout}).on_done([](const Result<void>&) {});
}

std::optional<Trailer> take_trailer(Message& message) {
  const std::string_view bytes = message.metadata;
  constexpr std::size_t end_size = 2 * sizeof(std::uint64_t);
  if (bytes.size() < end_size) return {};
  const std::size_t fields_end = bytes.size() - end_size;
  std::size_t text_size = 0;
  std::uint64_t mark = 0;
  FieldReader(bytes.substr(fields_end), {})(text_size, mark);
  if (mark != magic || text_size > fields_end) return {};

  std::optional<Trailer> trailer(std::in_place);
  FieldReader reader(bytes.substr(text_size, fields_end - text_size), message.tensors);
  code_trailer(reader, *trailer, message);
  if (!reader.read_all() || trailer->kind > Trailer::Kind::dropped) return {};
  message.tensors.erase(message.tensors.begin(),
                        message.tensors.begin() + std::ssize(reader.taken_tensors()));
  message.metadata.resize(text_size);
  return trailer;
}

std::string world_name_for(const std::string& replica_name, Id random) {
  return std::string(replica_prefix) + replica_name + "/" + std::to_string(random);
}

std::string replica_name_in(const std::string& world_name) {
  return std::string(detail::replica_named_by(world_name).value_or(world_name));
}

bool is_loss(const Error& error) {
  return error.code == Errc::peer_lost || error.code == Errc::peer_left ||
         error.code == Errc::closed || error.code == Errc::evicted ||
         (error.code == Errc::resource_exhausted && error.peer && !error.peer.connected());
}

}  // namespace manyworld::serving
