// A rank's entry into a small collective, whose frame is written or read in one piece, where it
// lies in the link.
#pragma once

#include "collective/gate_note.hpp"
#include "link/frame.hpp"

namespace manyworld::detail {

/// The same bytes as any other `gate` frame with an `enter` note whose payload is inlined. All
/// ranks that make the same call, other than an all_to_all, write the same fields.
class EntryFrame {
 public:
  /// It refers to `signature`.
  EntryFrame(std::uint64_t epoch, std::uint64_t number, const Signature& signature) noexcept
      : epoch_(epoch), number_(number), signature_(signature) {}

  static constexpr RouteOptions route_options{.inlined = true};
  /// All that comes before the payload.
  static constexpr std::size_t header_bytes = sizeof(FrameHeader) + 37;

  /// For the long way. It refers to `payload`.
  [[nodiscard]] GateNote note(ConstBytes payload) const {
    return {GateNote::Kind::enter, epoch_, number_, {signature_, route_options}, {}, {}, payload};
  }

  void write(std::byte* to, ConstBytes payload) const noexcept {
    PlacedWriter out(to);
    describe(out, payload.size());
    if (!payload.empty()) out.put_raw(payload.data(), payload.size());
  }

  /// If `stream` starts with all of this entry, with a payload of that size, copies the payload. It
  /// compares bytes and decodes nothing, so another call or malformed input just fails to match.
  [[nodiscard]] bool read(ConstBytes stream, Bytes payload) const noexcept {
    if (stream.size() < header_bytes + payload.size()) return false;
    FieldComparer found(stream.data());
    describe(found, payload.size());
    if (!found.equal()) return false;
    if (!payload.empty()) std::memcpy(payload.data(), stream.data() + header_bytes, payload.size());
    return true;
  }

 private:
  template <class Sink>
  void describe(FieldWriter<Sink>& out, std::size_t payload_bytes) const noexcept {
    const std::size_t body_bytes = header_bytes - sizeof(FrameHeader) + payload_bytes;
    out.put(FrameType::gate, static_cast<std::uint32_t>(body_bytes), std::uint32_t{0});
    out.put(GateNote::Kind::enter, epoch_, number_);
    encode_call(out, signature_, route_options);
  }

  std::uint64_t epoch_;
  std::uint64_t number_;
  const Signature& signature_;
};

}  // namespace manyworld::detail
