// Fuzzes a ring with a script of writes, reads, and a peer's scribbles on the shared memory.
//
// Until the first scribble the reader must get exactly what was written. After it, both ends must
// only stay inside the ring, which has an allocation of its own so that ASan guards its edges.
#include <array>

#include "harness.hpp"
#include "link/ring.hpp"

namespace manyworld::detail::fuzz {
namespace {

enum class Step : std::uint8_t { write, read, scribble_length, scribble_consumed };
constexpr std::size_t max_piece = 2048;

/// The stream repeats with a period that no ring's size is a multiple of.
ConstBytes stream_at(std::size_t position, std::size_t size) {
  constexpr std::size_t period = 251;
  static const Buffer pattern = [] {
    Buffer bytes(period + max_piece);
    for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i % period);
    return bytes;
  }();
  return ConstBytes(pattern).subspan(position % period, size);
}

class Script {
 public:
  explicit Script(std::size_t ring_bytes) : memory_(ring_bytes / sizeof(std::uint64_t)) {}

  void play(Step step, ByteReader& in) {
    const std::size_t number = in.get<std::uint16_t>();
    if (step == Step::write) return write(1 + number % max_piece, in.get<std::uint8_t>());
    if (step == Step::read) return static_cast<void>(read(1 + number % max_piece));
    honest_ = false;
    if (step == Step::scribble_consumed) return control_.consumed.store(in.get<std::uint64_t>());
    ring_.length_at(number * Ring::line).store(in.get<std::uint64_t>());
  }

  void finish() {
    if (!honest_) return;
    while (read(max_piece) != 0) continue;
    require(read_ == written_, "all that was written is read");
    require(writer_.writable(), "a ring that has been drained has room");
  }

 private:
  void write(std::size_t size, std::size_t split) {
    split = std::min(split, size);
    const ConstBytes bytes = stream_at(written_, size);
    const std::array parts{bytes.first(split), bytes.subspan(split)};
    const bool had_room = writer_.writable();
    const std::size_t taken = writer_.write(parts, 0, size);
    require(taken <= size, "a write takes no more than it is given");
    require(!honest_ || had_room == (taken != 0), "`writable` foretells a write");
    written_ += taken;
  }

  std::size_t read(std::size_t size) {
    const Bytes into = Bytes(scratch_).last(size);
    const bool was_corrupt = reader_.corrupt();
    const bool had_bytes = reader_.readable();
    const std::size_t got = reader_.read(into);
    require(got <= size, "a read gives no more than is asked for");
    require(!was_corrupt || (got == 0 && reader_.corrupt()), "a corrupt ring stays shut");
    if (!honest_) return got;
    require(!reader_.corrupt() && had_bytes == (got != 0), "`readable` foretells a read");
    require(text_of(into.first(got)) == text_of(stream_at(read_, got)), "bytes come in order");
    read_ += got;
    require(read_ <= written_, "nothing is read twice");
    return got;
  }

  RingControl control_{};
  std::vector<std::uint64_t> memory_;
  Ring ring_{&control_, std::as_writable_bytes(std::span(memory_))};
  RingWriter writer_{ring_};
  RingReader reader_{ring_};
  Buffer scratch_ = Buffer(max_piece);
  std::size_t written_ = 0;
  std::size_t read_ = 0;
  bool honest_ = true;
};

}  // namespace

std::vector<Buffer> seeds() {
  ByteWriter out;
  out.put(std::uint8_t{0});
  for (std::uint16_t size = 3; size < max_piece; size *= 5) {
    out.put(Step::write, size, std::uint8_t{2}, Step::read, size);
  }
  const Buffer honest = copy_of(out.bytes());
  out.put(Step::scribble_length, std::uint16_t{1}, std::uint64_t{1016});
  out.put(Step::scribble_consumed, std::uint16_t{0}, std::uint64_t{64});
  return {honest, copy_of(out.bytes())};
}

void test_one(ConstBytes input) {
  ByteReader in(input);
  Script script(std::size_t{1024} << (in.get<std::uint8_t>() % 4U));
  while (in.remaining() != 0) {
    // Most bytes stand for a write or a read, so that long honest runs are common.
    const auto choice = in.get<std::uint8_t>();
    script.play(static_cast<Step>(choice < 4 ? choice : choice % 2), in);
  }
  script.finish();
}

}  // namespace manyworld::detail::fuzz
