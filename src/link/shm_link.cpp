// The link over two rings in shared memory. A Unix socket is its doorbell and reports a crash.
#include "link/shm_link.hpp"

#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "core/pages.hpp"
#include "link/ring.hpp"
#include "link/shared_memory.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t ring_bytes = std::size_t{1} << 20U;
constexpr std::size_t control_bytes = 4096;
constexpr std::size_t segment_bytes = control_bytes + 2 * ring_bytes;

struct Unmap {
  void operator()(std::byte* start) const noexcept { munmap(start, segment_bytes); }
};
using Mapping = std::unique_ptr<std::byte, Unmap>;

Ring ring_in(const Mapping& mapping, std::size_t index) {
  return {reinterpret_cast<RingControl*>(mapping.get()) + index,
          {mapping.get() + control_bytes + index * ring_bytes, ring_bytes}};
}

void set(std::atomic<std::uint32_t>& flag, std::uint32_t value) {
  if (flag.load() != value) flag.store(value);
}

class ShmLink final : public Link {
 public:
  ShmLink(Mapping mapping, Fd socket, bool dialer)
      : mapping_(std::move(mapping)),
        socket_(std::move(socket)),
        reader_(ring_in(mapping_, dialer ? 0 : 1)),
        writer_(ring_in(mapping_, dialer ? 1 : 0)) {}

  [[nodiscard]] Route route() const override { return Route::shm; }

  void start(ControlLoop& loop, Job on_ready) override {
    loop_ = &loop;
    on_ready_ = on_ready;
    watch_.emplace(loop, socket_.get(), std::move(on_ready));
    watch_->arm(true, false);
  }

  std::size_t read(Bytes into) override {
    std::size_t total = 0;
    while (const std::size_t count = reader_.read(into.subspan(total))) {
      total += count;
      tell_of_room();
      if (total == into.size() || total >= max_step) break;
    }
    return total;
  }

  std::size_t write(std::span<const ConstBytes> parts) override {
    std::size_t size = 0;
    for (const ConstBytes part : parts) size += part.size();
    size = std::min(size, max_step);
    std::size_t total = 0;
    std::size_t skip = 0;
    while (total < size) {
      while (skip >= parts.front().size()) {
        skip -= parts.front().size();
        parts = parts.subspan(1);
      }
      const std::size_t count = writer_.write(parts, skip, size - total);
      if (count == 0) break;
      total += count;
      skip += count;
      tell_of_record();
    }
    return total;
  }

  ConstBytes peek() override { return reader_.peek(); }
  void skip(std::size_t bytes) override {
    reader_.skip(bytes);
    tell_of_room();
  }
  std::byte* reserve(std::size_t bytes) override { return writer_.reserve(bytes); }
  void commit(std::size_t bytes) override {
    writer_.commit(bytes);
    tell_of_record();
  }

  // Each side frees only the ring that it writes, so no write can be under way there. It keeps what
  // is unread, and the page that the reader watches. The segment's size, which is sealed, stays.
  void trim() override {
    reader_.publish_position();
    for (const Bytes spent : writer_.take_spent(page_bytes()))
      discard_pages(spent, Backing::shared);
  }

  // A frame would wake the peer, and in time touch every page of an idle ring.
  bool pulse(TimePoint now) override {
    writer_.control().pulse = now.time_since_epoch().count();
    return true;
  }
  std::optional<TimePoint> take_pulse() override {
    const std::int64_t pulse = reader_.control().pulse;
    if (std::exchange(last_pulse_, pulse) == pulse) return {};
    return TimePoint(Duration(pulse));
  }

  std::optional<std::string> end_reason() override {
    if (reader_.corrupt()) return "its shared memory is corrupt";
    if (hung_up_ && !reader_.readable())
      return std::string(died_ ? death_reason : "connection closed");
    return {};
  }

  void arm(bool readable, bool writable) override {
    if (readable) {
      // For the peer's `trim`, which may come before this side's.
      reader_.publish_position();
      set(reader_.control().reader_waits, 1);
    }
    if (writable) set(writer_.control().writer_waits, 1);
    const bool ready =
        (readable && (hung_up_ || reader_.readable())) || (writable && writer_.writable());
    if (ready && !std::exchange(posted_, true)) loop_->post(on_ready_);
  }

  // The socket stays watched, so a crash is still noticed at once.
  void park() override {
    set(reader_.control().reader_waits, 0);
    set(writer_.control().writer_waits, 0);
  }

  void acknowledge() override {
    posted_ = false;
    if (hung_up_) return;
    std::array<char, 256> rings{};
    const ssize_t got = recv(socket_.get(), rings.data(), rings.size(), 0);
    hung_up_ = got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR);
    if (!hung_up_) watch_->arm(true, false);
  }

  void shut_down_writing() override { shutdown(socket_.get(), SHUT_WR); }
  void on_peer_died() override { hung_up_ = died_ = true; }

 private:
  void tell_of_room() {
    if (reader_.take_made_room() && Ring::take(reader_.control().writer_waits)) ring_doorbell();
  }
  void tell_of_record() {
    if (Ring::take(writer_.control().reader_waits)) ring_doorbell();
  }
  /// If the socket is full, the bytes that are in it will wake the peer.
  void ring_doorbell() { send(socket_.get(), "", 1, MSG_NOSIGNAL); }

  Mapping mapping_;
  Fd socket_;
  std::optional<FdWatch> watch_;
  ControlLoop* loop_ = nullptr;
  Job on_ready_;
  bool posted_ = false;
  bool hung_up_ = false;
  bool died_ = false;
  std::int64_t last_pulse_ = 0;
  RingReader reader_;
  RingWriter writer_;
};

}  // namespace

std::size_t shm_segment_bytes() { return segment_bytes; }

std::unique_ptr<Link> make_shm_link(const Fd& memory, Fd socket, bool dialer) {
  Mapping mapping(
      static_cast<std::byte*>(map_shared(memory, segment_bytes, PROT_READ | PROT_WRITE)));
  return std::make_unique<ShmLink>(std::move(mapping), std::move(socket), dialer);
}

}  // namespace manyworld::detail
