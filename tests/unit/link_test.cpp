// The parts of a link: addresses, frames, and the codecs of descriptions and packets.
#include <gtest/gtest.h>

#include <array>

#include "buffers.hpp"
#include "collective/entry_frame.hpp"
#include "link/address.hpp"
#include "link/description.hpp"
#include "link/frame.hpp"
#include "link/handshake.hpp"
#include "link/plain_frame.hpp"
#include "worlds/membership/roster.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;
using namespace std::string_literals;

TEST(Address, TakesNamesAndBothFamiliesWithOrWithoutAPort) {
  const auto parsed = [](std::string_view text) {
    const Address address = parse_address(text, "address");
    EXPECT_EQ(parse_address(address.text(), "address").host, address.host);
    return address.host + " " + (address.port ? std::to_string(*address.port) : "none");
  };
  EXPECT_EQ(parsed("127.0.0.1:29500"), "127.0.0.1 29500");
  EXPECT_EQ(parsed(" leader-0.my_job:0\n"), "leader-0.my_job 0");
  EXPECT_EQ(parsed("leader"), "leader none");
  EXPECT_EQ(parsed("[::1]:65535"), "::1 65535");
  EXPECT_EQ(parsed("[::1]"), "::1 none");
  EXPECT_EQ(parsed("::1:80"), "::1:80 none");
  EXPECT_EQ(parsed("[fe80::1%lo]:1"), "fe80::1%lo 1");
  EXPECT_THROW(parse_address("[fe80::1%lo:\xcd]:1", "address"), Exception);
}

TEST(Address, AMalformedOneIsRefusedByTheOptionsName) {
  const std::vector<std::string> malformed{
      "",        ":80",         "host:", "host:65536",  "host:-1",       "host:+1",
      "host:8o", "tcp://h:80",  "[::1",  "[::1]80",     "[127.0.0.1]:1", "[]:80",
      "a:b:c",   "300.0.0.1:1", "29500", "two words:1", "a\0b:1"s,       std::string(254, 'a'),
      "1.2.3",   "::1%no_such", "host/x"};
  for (const std::string& text : malformed) {
    try {
      parse_address(text, "listen_address");
      ADD_FAILURE() << text << " was taken";
    } catch (const Exception& error) {
      EXPECT_EQ(error.code(), Errc::invalid_argument);
      EXPECT_NE(error.error().cause.find("listen_address"), std::string::npos);
    }
  }
}

Endpoint endpoint(const std::string& host, std::uint16_t port = 80) {
  return Endpoint::numeric(host, port).value_or(Endpoint());
}

TEST(Endpoint, HasOneFormPerAddress) {
  EXPECT_EQ(endpoint("::ffff:127.0.0.1").text(), "127.0.0.1:80");
  EXPECT_EQ(endpoint("0:0::1").with_port(443).text(), "[::1]:443");
  EXPECT_FALSE(Endpoint::numeric("localhost", 80));
}

TEST(Endpoint, AWildcardCoversItsPortInTheFamiliesThatItHears) {
  EXPECT_TRUE(endpoint("::").covers(endpoint("127.0.0.1")));
  EXPECT_TRUE(endpoint("0.0.0.0").covers(endpoint("127.0.0.1")));
  EXPECT_FALSE(endpoint("0.0.0.0").covers(endpoint("::1")));
  EXPECT_FALSE(endpoint("::").covers(endpoint("::1", 81)));
  EXPECT_FALSE(endpoint("127.0.0.1").covers(endpoint("127.0.0.2")));
}

/// Reads back what it was given, `step` bytes at a time.
class Loop final : public ByteStream {
 public:
  explicit Loop(std::size_t step) : step_(step) {}

  std::size_t write(std::span<const ConstBytes> parts) override {
    std::size_t moved = 0;
    for (const ConstBytes part : parts) {
      const ConstBytes taken = part.first(std::min(part.size(), step_ - moved));
      bytes_.insert(bytes_.end(), taken.begin(), taken.end());
      moved += taken.size();
    }
    return moved;
  }
  std::size_t read(Bytes into) override {
    const std::size_t count = std::min({into.size(), step_, bytes_.size() - read_});
    std::ranges::copy(ConstBytes(bytes_).subspan(read_, count), into.begin());
    read_ += count;
    return count;
  }

 private:
  std::size_t step_;
  Buffer bytes_;
  std::size_t read_ = 0;
};

FrameReader::Step read_frame(FrameReader& reader, ByteStream& link) {
  FrameReader::Step step = FrameReader::Step::partial;
  while (step == FrameReader::Step::partial) step = reader.read_from(link);
  return step;
}

TEST(Frame, SurvivesAnySplitAndAHeartbeatNeverLandsInsideIt) {
  const Buffer payload = random_bytes(100);
  const std::string text(70'000, 'x');
  for (const std::size_t step : {1, 5, 12, 13, 4096, 1'000'000}) {
    SCOPED_TRACE(step);
    Loop link(step);
    FrameWriter writer;
    writer.begin(FrameType::message, payload.size()).put(text);
    writer.end();
    writer.load();
    writer.add_payload(payload);
    writer.advance(link.write(writer.batch()));
    writer.queue(FrameType::heartbeat);
    while (writer.batch_bytes() != 0) writer.advance(link.write(writer.batch()));
    writer.load();
    while (writer.batch_bytes() != 0) writer.advance(link.write(writer.batch()));

    FrameReader reader;
    ASSERT_EQ(read_frame(reader, link), FrameReader::Step::complete);
    EXPECT_TRUE(ByteReader(reader.body()).text() == text);
    Buffer got(reader.header().payload_bytes);
    for (std::size_t at = 0; at < got.size();) at += link.read(Bytes(got).subspan(at));
    EXPECT_TRUE(got == payload);
    ASSERT_EQ(read_frame(reader, link), FrameReader::Step::complete);
    EXPECT_EQ(reader.header().type, FrameType::heartbeat);
    EXPECT_EQ(read_frame(reader, link), FrameReader::Step::dry);
  }
}

TEST(Frame, LengthsBeyondTheLimitsAreMalformed) {
  const auto outcome = [](std::uint32_t body_bytes, std::uint32_t payload_bytes) {
    const FrameHeader header{FrameType::message, body_bytes, payload_bytes};
    Loop link(sizeof header);
    link.write(std::array<ConstBytes, 1>{std::as_bytes(std::span(&header, 1))});
    FrameReader reader(100);
    return read_frame(reader, link);
  };
  EXPECT_EQ(outcome(max_body_bytes + 100, max_inline_bytes), FrameReader::Step::dry);
  EXPECT_EQ(outcome(max_body_bytes + 101, 0), FrameReader::Step::malformed);
  EXPECT_EQ(outcome(0, max_inline_bytes + 1), FrameReader::Step::malformed);
}

TEST(PlainFrame, HasTheBytesOfAnyMessageFrameAndRecognisesNoOthers) {
  const std::vector sent{Tensor::full<float>({2, 4}, 1.5F)};
  constexpr Tag tag = 0x0102030405060708;
  FrameWriter writer;
  encode_description(writer.begin(FrameType::message, 32), tag, {}, sent);
  writer.end();
  writer.load();
  writer.add_payload(sent[0].bytes());

  Buffer usual(writer.batch_bytes());
  Loop link(usual.size());
  writer.advance(link.write(writer.batch()));
  link.read(usual);

  ASSERT_TRUE(PlainFrame::fits({}, sent));
  const PlainFrame frame({}, sent[0]);
  Buffer written(frame.bytes());
  frame.write(written.data(), tag);
  ASSERT_TRUE(written == usual);

  const std::vector buffers{Tensor::zeros({2, 4})};
  const PlainFrame wanted({}, buffers[0]);
  Tag found = 0;
  ASSERT_TRUE(wanted.recognise(usual, found));
  EXPECT_EQ(found, tag);
  wanted.read(usual);
  EXPECT_TRUE(std::ranges::equal(buffers[0].bytes(), sent[0].bytes()));

  for (std::size_t i = 0; i < usual.size(); ++i) {
    EXPECT_FALSE(wanted.recognise(ConstBytes(usual).first(i), found)) << i;
    Buffer changed = usual;
    changed[i] ^= std::byte{1};
    const bool in_tag = i >= sizeof(FrameHeader) && i < sizeof(FrameHeader) + sizeof tag;
    EXPECT_EQ(wanted.recognise(changed, found), in_tag || i >= usual.size() - 32) << i;
  }
}

TEST(PlainFrame, IsOnlyForOneSmallContiguousTensorOnTheCpu) {
  const Tensor square = Tensor::zeros({2, 2});
  for (const Tensor& tensor : {Tensor(), Tensor::empty({1024}), square.view({2, 2}, {1, 2}),
                               Tensor::borrow(square.data(), {4}, float32, {}, cuda())}) {
    EXPECT_FALSE(PlainFrame::fits({}, std::span(&tensor, 1)));
  }
  EXPECT_FALSE(PlainFrame::fits(std::string(PlainFrame::max_bytes, 'x'), std::span(&square, 1)));
  EXPECT_FALSE(PlainFrame::fits({}, std::array{square, square}));
  EXPECT_FALSE(PlainFrame::fits({}, {}));
}

TEST(EntryFrame, HasTheBytesOfAnyEntryAndRecognisesNoOthers) {
  const Signature signature{CollectiveKind::reduce, int32, ReduceOp::max, 2, 1};
  const EntryFrame frame(0x0102030405060708, 9, signature);
  const Buffer payload{std::byte{1}, std::byte{2}, std::byte{3}, std::byte{4}};
  FrameWriter writer;
  encode_gate_note(writer.begin(FrameType::gate, 0), frame.note(payload));
  writer.end();
  writer.load();
  const Buffer usual(writer.batch()[0].begin(), writer.batch()[0].end());

  Buffer written(EntryFrame::header_bytes + payload.size());
  frame.write(written.data(), payload);
  ASSERT_TRUE(written == usual);
  Buffer found(payload.size());
  ASSERT_TRUE(frame.read(usual, found));
  EXPECT_TRUE(found == payload);

  EXPECT_FALSE(frame.read(usual, Bytes(found).first(3)));
  for (std::size_t i = 0; i < usual.size(); ++i) {
    EXPECT_FALSE(frame.read(ConstBytes(usual).first(i), found)) << i;
    Buffer changed = usual;
    changed[i] ^= std::byte{1};
    EXPECT_EQ(frame.read(changed, found), i >= EntryFrame::header_bytes) << i;
  }
}

Buffer describe(const std::string& metadata, const std::vector<Tensor>& tensors) {
  ByteWriter out;
  encode_description(out, UINT64_MAX, metadata, tensors);
  EXPECT_EQ(out.size(), description_bytes(metadata, tensors));
  return copy_of(out.bytes());
}

bool decodes(ConstBytes bytes, Description& description) {
  ByteReader in(bytes);
  return decode_description(in, description).ok;
}

TEST(Description, RoundTripsAndLeavesNothingOfTheLastOne) {
  const std::vector tensors{Tensor::empty({2, 3}), Tensor::empty({}, int64), Tensor::empty({0, 9}),
                            Tensor::empty({3}, {DTypeCode{200}, 4})};
  Description description;
  ASSERT_TRUE(decodes(describe("a\0b"s, tensors), description));
  EXPECT_EQ(description.tag, UINT64_MAX);
  EXPECT_EQ(description.metadata, "a\0b"s);
  EXPECT_TRUE(std::ranges::equal(description.specs, tensors, {}, {}, &Tensor::spec));
  EXPECT_EQ(description.payload_bytes, 24U + 8 + 0 + 2);

  ASSERT_TRUE(decodes(describe("", {}), description));
  EXPECT_TRUE(description.metadata.empty() && description.specs.empty());
  EXPECT_EQ(description.payload_bytes, 0U);
}

TEST(Description, EveryTruncationAndAnyExcessIsRefused) {
  Buffer bytes = describe("note", {Tensor::empty({2, 3}), Tensor::empty({})});
  Description description;
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(decodes(ConstBytes(bytes).first(size), description)) << size;
  }
  bytes.emplace_back();
  EXPECT_FALSE(decodes(bytes, description));
}

TEST(Description, SizesBeyondTheLimitsAreRefused) {
  std::uint8_t byte = 0;
  const Tensor vast = Tensor::borrow(&byte, {std::int64_t{1} << 59U}, uint8, {0});
  Description description;
  EXPECT_TRUE(decodes(describe("", {vast}), description));
  EXPECT_FALSE(decodes(describe("", std::vector(32, vast)), description));
  EXPECT_FALSE(decodes(describe("", std::vector(max_tensors + 1, Tensor::empty({}))), description));

  // The last field is the last dimension.
  Buffer negative = describe("", {Tensor::empty({1})});
  std::ranges::fill(Bytes(negative).last(8), std::byte{0xff});
  EXPECT_FALSE(decodes(negative, description));
}

Buffer encoded(const HandshakePacket& packet) {
  ByteWriter out;
  encode_packet(out, packet);
  return copy_of(out.bytes());
}

/// Feeds `reader` one byte at a time, and takes off `bytes` what it asked for.
std::optional<HandshakePacket> feed(HandshakeReader& reader, ConstBytes& bytes) {
  while (!bytes.empty() && !reader.malformed()) {
    reader.space()[0] = bytes[0];
    bytes = bytes.subspan(1);
    if (std::optional<HandshakePacket> packet = reader.advance(1)) return packet;
  }
  return {};
}

std::optional<HandshakePacket> decoded(ConstBytes bytes) {
  HandshakeReader reader;
  return feed(reader, bytes);
}

/// Changes the length of the body, in the envelope too.
Buffer with_body_size(Buffer packet, std::uint32_t size) {
  const std::size_t envelope = HandshakeReader().space().size();
  std::memcpy(&packet[envelope - sizeof size], &size, sizeof size);
  packet.resize(envelope + size);
  return packet;
}

std::vector<HandshakePacket> sample_packets() {
  return {Hello{.features = 1,
                .world = "left",
                .size = 4,
                .backend = Backend::gloo,
                .timeout = 2s,
                .rank = 3,
                .incarnation = 5,
                .pid = 6,
                .to_rank = 2,
                .to_incarnation = 7,
                .address = "host:8"},
          Opening{.to_manager = 1, .has_token = true, .probe = {2, true}},
          Sealed{"records"},
          Refusal{RefusalCode::rank_taken, "taken"},
          Welcome{newest_wire_version, 2, 3, 4s, {true, "why"}, {5, 6, true}},
          Confirm{{false, "why not"}},
          Admit{{true, ""}}};
}

TEST(HandshakePacket, EachKindRoundTripsThroughOneReader) {
  HandshakeReader reader;
  for (const HandshakePacket& packet : sample_packets()) {
    const Buffer bytes = encoded(packet);
    ConstBytes rest = bytes;
    EXPECT_TRUE(encoded(feed(reader, rest).value_or(HandshakePacket())) == bytes) << packet.index();
    EXPECT_TRUE(rest.empty());
  }
}

TEST(HandshakePacket, AShortBodyIsMalformedButFieldsOfALaterBuildAreIgnored) {
  for (const HandshakePacket& packet : sample_packets()) {
    const Buffer bytes = encoded(packet);
    const auto body = static_cast<std::uint32_t>(bytes.size() - HandshakeReader().space().size());
    for (std::uint32_t size = 0; size < body; ++size) {
      EXPECT_FALSE(decoded(with_body_size(bytes, size))) << packet.index() << " cut to " << size;
    }
    EXPECT_TRUE(encoded(decoded(with_body_size(bytes, body + 9)).value_or(HandshakePacket())) ==
                bytes);
    EXPECT_FALSE(decoded(with_body_size(bytes, HandshakeReader::max_packet_bytes + 1)));
  }
}

TEST(HandshakePacket, OnlyTheVersionsAreReadOfAnOpeningFromAnotherWire) {
  constexpr std::uint16_t next = newest_wire_version + 1;
  const Buffer bytes = with_body_size(encoded(Opening{next, next}), 2 * sizeof next);
  EXPECT_EQ(std::get<Opening>(decoded(bytes).value_or(HandshakePacket())).oldest_version, next);
}

TEST(HandshakePacket, AStrangerIsKnownFromItsFirstByte) {
  HandshakeReader reader;
  reader.space()[0] = std::byte{'G'};
  EXPECT_FALSE(reader.advance(1));
  EXPECT_TRUE(reader.malformed());
}

TEST(HandshakePacket, AReasonArrivesBoundedAndOnOneLine) {
  const Buffer bytes = encoded(Refusal{RefusalCode::not_yet, "a\n" + std::string(100'000, 'b')});
  EXPECT_TRUE(
      std::get<Refusal>(decoded(bytes).value_or(HandshakePacket())).text.starts_with(R"(a\x0ab)"));
}

Buffer encoded(const Roster& roster) {
  ByteWriter out;
  encode_roster(out, roster);
  return copy_of(out.bytes());
}

std::optional<Roster> roster_of_three(ConstBytes bytes) {
  ByteReader in(bytes);
  return decode_roster(in, 3);
}

TEST(Roster, RoundTripsAndRefusesEveryTruncation) {
  const Buffer bytes = encoded(Roster{{{1, 11, "host:1"}, {2, 21, ""}}, Epoch{5, 6}});
  EXPECT_TRUE(encoded(roster_of_three(bytes).value_or(Roster())) == bytes);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(roster_of_three(ConstBytes(bytes).first(size))) << size;
  }
}

TEST(Roster, ARankOutsideTheWorldOrWithoutAnIncarnationIsRefused) {
  for (const Roster::Entry& entry : {Roster::Entry{-1, 1}, {0, 1}, {3, 1}, {1, 0}}) {
    EXPECT_FALSE(roster_of_three(encoded(Roster{{entry}}))) << entry.rank;
  }
}

}  // namespace
}  // namespace manyworld::detail
