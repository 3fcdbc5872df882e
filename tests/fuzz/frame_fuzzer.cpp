// Fuzzes the frame reader, and the decoders of the bodies that have any structure.
//
// An input is four limits, the size of the link's reads, and then a stream of frames.
#include <algorithm>

#include "harness.hpp"
#include "link/description.hpp"
#include "link/frame.hpp"
#include "worlds/membership/roster.hpp"

namespace manyworld::detail::fuzz {
namespace {

constexpr int world_size = 4096;

/// Gives its bytes in pieces of one size.
class Replay final : public ByteStream {
 public:
  Replay(ConstBytes bytes, std::size_t step) : rest_(bytes), step_(step) {}

  std::size_t read(Bytes into) override {
    const std::size_t count = std::min({into.size(), rest_.size(), step_});
    std::copy_n(rest_.begin(), count, into.begin());
    skip(count);
    return count;
  }
  void skip(std::size_t count) { rest_ = rest_.subspan(std::min(count, rest_.size())); }
  [[nodiscard]] ConstBytes rest() const { return rest_; }

  std::size_t write(std::span<const ConstBytes> /*parts*/) override { return 0; }

 private:
  ConstBytes rest_;
  std::size_t step_;
};

/// A decoder may take this much memory for a body of that size, whatever the body claims.
std::size_t allowance(ConstBytes body) { return 1024 + 16 * body.size(); }

Decoded decode(ConstBytes body, Description& description, const MessageSize& limits) {
  const AllocationBound bound(allowance(body));
  ByteReader in(body);
  return decode_description(in, description, limits);
}

Tensor without_memory(const TensorSpec& spec) {
  static std::byte never_read;
  return Tensor::borrow(&never_read, spec.shape, spec.dtype, {}, spec.device);
}

void check_description(ConstBytes body, const MessageSize& limits, Description& reused) {
  Description whole;
  const Decoded decoded = decode(body, whole, wire_limits);
  const Decoded limited = decode(body, reused, limits);
  require(limited.ok == (decoded.ok && decoded.size.within(limits)), "the limits are exact");
  if (!decoded.ok) return;
  require(limited.ok == describe_excess(limited.size, limits, "its").empty(),
          "a refusal names a limit");
  require(!limited.ok || body.size() <= max_description_bytes(limits), "a body's bound holds");

  // An exception here would be a description that the receiver cannot make tensors for.
  std::vector<Tensor> tensors;
  for (const SpecView& spec : whole.specs) tensors.push_back(without_memory(spec));
  const MessageSize size = size_of(whole.metadata, tensors);
  require(
      size.within(decoded.size) && decoded.size.within(size) && size.bytes == whole.payload_bytes,
      "sender and receiver measure alike");
  ByteWriter out;
  encode_description(out, whole.tag, whole.metadata, tensors);
  require(out.size() == body.size() && out.size() == description_bytes(whole.metadata, tensors),
          "sender and receiver charge the same credit");
  require(decode(out.bytes(), reused, wire_limits).ok && reused.tag == whole.tag &&
              reused.metadata == whole.metadata && std::ranges::equal(reused.specs, whole.specs) &&
              reused.payload_bytes == whole.payload_bytes,
          "a description round-trips");
}

std::optional<Roster> decode(ConstBytes body) {
  const AllocationBound bound(allowance(body));
  ByteReader in(body);
  return decode_roster(in, world_size);
}

void check_roster(ConstBytes body) {
  const std::optional<Roster> roster = decode(body);
  if (!roster) return;
  for (const Roster::Entry& entry : roster->entries) {
    require(entry.rank > 0 && entry.rank < world_size && entry.incarnation != 0,
            "a roster names only members");
  }
  ByteWriter out;
  encode_roster(out, *roster);
  const std::optional<Roster> again = decode(out.bytes());
  const auto same = [](const Roster::Entry& a, const Roster::Entry& b) {
    return a.rank == b.rank && a.incarnation == b.incarnation && a.address == b.address;
  };
  require(again && again->epoch == roster->epoch &&
              std::ranges::equal(again->entries, roster->entries, same),
          "a roster round-trips");
}

/// False if the stream has ended or is malformed.
bool read_frame(FrameReader& reader, Replay& link) {
  const ConstBytes stream = link.rest();
  const AllocationBound bound((std::size_t{256} << 10U) + 4 * stream.size());
  FrameReader::Step step = FrameReader::Step::partial;
  while (step == FrameReader::Step::partial) step = reader.read_from(link);
  require(step != FrameReader::Step::dry || link.rest().empty(), "a reader takes what there is");
  if (step != FrameReader::Step::complete) return false;
  const ConstBytes taken = stream.first(stream.size() - link.rest().size());
  require(text_of(taken.subspan(sizeof(FrameHeader))) == text_of(reader.body()),
          "a reader takes one header and its body, however they are split");
  require(reader.header().payload_bytes <= max_inline_bytes, "a payload is within its limit");
  return true;
}

Buffer seed(FrameType type, const ByteWriter& body) {
  ByteWriter out;
  out.put(std::uint64_t{100}, std::uint8_t{3}, std::uint8_t{3}, std::uint8_t{8}, std::uint8_t{200});
  out.put(type, static_cast<std::uint32_t>(body.size()), std::uint32_t{0});
  out.put_raw(body.bytes().data(), body.size());
  out.put(FrameType::heartbeat, std::uint32_t{0}, std::uint32_t{0});
  return copy_of(out.bytes());
}

}  // namespace

std::vector<Buffer> seeds() {
  const std::vector tensors{without_memory({{2, 3}, float32}), without_memory({{}, int64}),
                            without_memory({{0, 9, 1}, uint8, cuda()})};
  ByteWriter message;
  encode_description(message, 7, "note", tensors);
  ByteWriter offer;
  offer.put(std::uint64_t{1}, Route::tcp);
  encode_description(offer, 0, "", std::span(tensors).first(1));
  ByteWriter roster;
  encode_roster(roster, {{{1, 11, "127.0.0.1:1"}, {2, 12, "[::1]:2"}}, Epoch{5, 6}});
  return {seed(FrameType::message, message), seed(FrameType::offer, offer),
          seed(FrameType::roster, roster)};
}

void test_one(ConstBytes input) {
  ByteReader in(input);
  const MessageSize limits{std::min(in.get<std::uint64_t>(), wire_limits.bytes),
                           in.get<std::uint8_t>(), in.get<std::uint8_t>() % (max_dimensions + 1),
                           in.get<std::uint8_t>()};
  const std::size_t step = 1 + in.get<std::uint8_t>();
  Replay link(input.last(in.remaining()), step);
  FrameReader reader(max_description_bytes(limits));
  Description reused;
  while (read_frame(reader, link)) {
    constexpr std::size_t offer_fields = sizeof(std::uint64_t) + sizeof(Route);
    const FrameType type = reader.header().type;
    const ConstBytes body = reader.body();
    if (type == FrameType::message) check_description(body, limits, reused);
    if (type == FrameType::offer && body.size() >= offer_fields) {
      check_description(body.subspan(offer_fields), limits, reused);
    }
    if (type == FrameType::roster) check_roster(body);
    link.skip(reader.header().payload_bytes);
  }
}

}  // namespace manyworld::detail::fuzz
