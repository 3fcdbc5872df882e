// An idle link gives its memory back, and loses no byte by that.
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <random>
#include <thread>

#include "buffers.hpp"
#include "core/pages.hpp"
#include "link/shared_memory.hpp"
#include "link/shm_link.hpp"
#include "link/tls_link.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t mebibyte = std::size_t{1} << 20U;

/// Two links that are each other's ends, and a stream from the first to the second.
class IdleLink : public testing::Test {
 protected:
  void SetUp() override {
    std::array<int, 2> pair{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair.data()), 0);
    seal(memory, size_seals);
    writer = make_shm_link(memory, Fd::open([&] { return pair[0]; }), true);
    reader = make_shm_link(memory, Fd::open([&] { return pair[1]; }), false);
    for (Link* link : {writer.get(), reader.get()}) link->start(loop, [] {});
  }

  /// Puts TLS on top of the two links.
  void encrypt() {
    std::array<std::string, 2> arrived;
    const auto end = [&](TlsSession::Side side, std::string& from) {
      return std::make_unique<TlsSession>(side, tls_key_from("a secret"), [&from](Bytes into) {
        const std::size_t count = from.copy(reinterpret_cast<char*>(into.data()), into.size());
        from.erase(0, count);
        return count;
      });
    };
    auto dialer = end(TlsSession::Side::dialer, arrived[0]);
    auto listener = end(TlsSession::Side::listener, arrived[1]);
    for (int step = 0; step < 2; ++step) {
      dialer->shake_hands(arrived[1]);
      listener->shake_hands(arrived[0]);
    }
    writer = make_tls_link(std::move(writer), std::move(dialer));
    reader = make_tls_link(std::move(reader), std::move(listener));
  }

  void write(std::size_t most) {
    const ConstBytes part = ConstBytes(sent).subspan(written);
    const ConstBytes offered = part.first(std::min(most, part.size()));
    written += writer->write({&offered, 1});
  }
  void read(std::size_t most) {
    taken += reader->read(Bytes(got).subspan(taken, std::min(most, got.size() - taken)));
  }
  void carry(std::size_t until) {
    while (taken < until) {
      write(until - written);
      read(mebibyte);
      ASSERT_FALSE(reader->end_reason());
    }
  }

  /// Each side trims at random points, while the other goes on in its own thread.
  void carry_with_trims() {
    const TimePoint deadline = Clock::now() + 60s;
    const auto run = [&](Link& link, const std::size_t& done, unsigned seed, const auto& step) {
      std::mt19937 random(seed);
      while (done < sent.size() && Clock::now() < deadline) {
        const std::size_t before = done;
        step(1 + random() % (random() % 4 == 0 ? 100'000 : 3000));
        if (random() % 3 == 0) link.trim();
        if (done == before) std::this_thread::sleep_for(50us);
      }
    };
    std::thread writing([&] {
      std::size_t until = 0;
      run(*writer, written, 1, [&](std::size_t most) {
        if (until == written) until += most;
        write(until - written);
      });
    });
    run(*reader, taken, 2, [&](std::size_t most) { read(most); });
    writing.join();
    EXPECT_TRUE(got == sent);
  }

  [[nodiscard]] std::size_t shared_bytes() const {
    struct stat info {};
    EXPECT_EQ(fstat(memory.get(), &info), 0);
    return static_cast<std::size_t>(info.st_blocks) * 512;
  }

  ControlLoop loop{nullptr};
  Fd memory = make_shared_memory("test", shm_segment_bytes());
  std::unique_ptr<Link> writer;
  std::unique_ptr<Link> reader;
  const Buffer sent = random_bytes(5 * mebibyte);
  Buffer got = Buffer(sent.size());
  std::size_t written = 0;
  std::size_t taken = 0;
};

TEST_F(IdleLink, ARingsPagesGoBackAfterEachPause) {
  for (const std::size_t more : {100'000, 1'500'000, 5000, 5000, 5000, 1'000'000}) {
    carry(taken + more);
    if (more >= 1'000'000) {
      EXPECT_GE(shared_bytes(), 900'000U);
    }
    // The reader only goes to sleep. It need not trim.
    reader->arm(true, false);
    writer->trim();
    EXPECT_LE(shared_bytes(), 4 * page_bytes()) << more;
  }
  carry(sent.size());
  EXPECT_TRUE(got == sent);
}

TEST_F(IdleLink, AFrozenReaderFindsWhatItHadNotRead) {
  carry(700'000);
  for (int i = 0; i < 3; ++i) write(mebibyte);
  read(100);
  reader->trim();
  writer->trim();
  writer.reset();
  for (int i = 0; i < 3; ++i) read(mebibyte);
  ASSERT_EQ(taken, written);
  EXPECT_TRUE(std::ranges::equal(Bytes(got).first(taken), ConstBytes(sent).first(taken)));
}

TEST_F(IdleLink, ARingIsTrimmedWhileItsOtherEndIsBusy) { carry_with_trims(); }

TEST_F(IdleLink, TlsIsTrimmedInTheMiddleOfRecords) {
  encrypt();
  carry_with_trims();
}

TEST_F(IdleLink, TlsGivesBackThePagesThatOpenSslReadsInto) {
  // The source notes where OpenSSL reads to. The first trim comes with half of a record there.
  std::string arrived;
  std::string answers;
  Bytes buffer;
  const auto source = [&buffer](std::string& from) {
    return [&buffer, &from](Bytes into) {
      if (into.size() > buffer.size()) buffer = into;
      const std::size_t count = from.copy(reinterpret_cast<char*>(into.data()), into.size());
      from.erase(0, count);
      return count;
    };
  };
  TlsSession dialer(TlsSession::Side::dialer, tls_key_from("a secret"), source(answers));
  TlsSession listener(TlsSession::Side::listener, tls_key_from("a secret"), source(arrived));
  for (int step = 0; step < 2; ++step) {
    dialer.shake_hands(arrived);
    listener.shake_hands(answers);
  }
  listener.stream_from(source(arrived));
  const std::size_t size = 5 * TlsSession::max_record_bytes;
  dialer.encrypt(ConstBytes(sent).first(size), arrived);
  const std::string tail = arrived.substr(arrived.size() - 10'000);
  arrived.resize(arrived.size() - tail.size());
  const auto drain = [&] {
    while (const std::size_t count = listener.decrypt(Bytes(got).subspan(taken))) taken += count;
  };
  const auto resident_pages = [&] {
    const std::size_t page = page_bytes();
    const std::size_t lead = page - reinterpret_cast<std::uintptr_t>(buffer.data()) % page;
    std::vector<unsigned char> states((buffer.size() - lead) / page);
    EXPECT_EQ(mincore(buffer.data() + lead, states.size() * page, states.data()), 0);
    return std::ranges::count_if(states, [](unsigned state) { return (state & 1U) != 0; });
  };

  drain();
  listener.trim();
  EXPECT_GT(resident_pages(), 0);
  arrived = tail;
  drain();
  listener.trim();
  EXPECT_EQ(resident_pages(), 0);
  ASSERT_EQ(taken, size);
  EXPECT_TRUE(std::ranges::equal(Bytes(got).first(size), ConstBytes(sent).first(size)));
}

}  // namespace
}  // namespace manyworld::detail
