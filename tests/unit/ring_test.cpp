// The ring in shared memory, and its copies.
#include "link/ring.hpp"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <thread>

#include "buffers.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

class SmallRing : public testing::Test {
 protected:
  static constexpr std::size_t capacity = 1024;

  /// Writes from `bytes[skip]` on, handing the ring the bytes in two parts.
  std::size_t write(ConstBytes bytes, std::size_t skip, std::size_t size) {
    const std::array parts{bytes.first(bytes.size() / 2), bytes.subspan(bytes.size() / 2)};
    return writer.write(parts, skip, std::min(size, bytes.size() - skip));
  }
  std::size_t fill(ConstBytes bytes) {
    std::size_t written = 0;
    while (writer.writable()) written += write(bytes, written, 100);
    return written;
  }
  Buffer drain() {
    Buffer bytes(capacity);
    std::size_t size = 0;
    while (const std::size_t got = reader.read(Bytes(bytes).subspan(size))) size += got;
    bytes.resize(size);
    return bytes;
  }

  RingControl control{};
  alignas(Ring::line) std::array<std::byte, capacity> memory{};
  Ring ring{&control, memory};
  RingWriter writer{ring};
  RingReader reader{ring};
};

TEST_F(SmallRing, CarriesAStreamThroughManyWraps) {
  const Buffer sent = random_bytes(200 * capacity);
  Buffer got(sent.size());
  std::mt19937 random(2);
  std::size_t written = 0;
  std::size_t read = 0;
  while (read < sent.size()) {
    const std::size_t size = 1 + random() % (random() % 8 == 0 ? 2 * capacity : 130);
    if (written < sent.size() && random() % 2 == 0) {
      written += write(sent, written, size);
    } else {
      read += reader.read(Bytes(got).subspan(read, std::min(size, got.size() - read)));
    }
    ASSERT_EQ(reader.readable(), read < written);
    ASSERT_TRUE(writer.writable() || read < written);
    ASSERT_FALSE(reader.corrupt());
  }
  EXPECT_TRUE(got == sent);
}

TEST_F(SmallRing, WhenFullItTakesNothingUntilTheReaderMakesRoom) {
  const Buffer sent = random_bytes(2 * capacity);
  const std::size_t written = fill(sent);
  EXPECT_GT(written, capacity / 2);
  EXPECT_EQ(write(sent, written, 1), 0U);
  EXPECT_FALSE(reader.take_made_room());
  EXPECT_TRUE(drain() == copy_of(ConstBytes(sent).first(written)));
  EXPECT_TRUE(reader.take_made_room());
  EXPECT_FALSE(reader.take_made_room());
  EXPECT_TRUE(writer.writable());
}

TEST_F(SmallRing, ARecordIsReservedWholeOrNotAtAllAndSeenOnlyOnceCommitted) {
  const Buffer sent = random_bytes(600);
  std::byte* place = writer.reserve(sent.size());
  ASSERT_NE(place, nullptr);
  std::ranges::copy(sent, place);
  EXPECT_TRUE(reader.peek().empty());
  writer.commit(sent.size());
  EXPECT_EQ(writer.reserve(sent.size()), nullptr);
  EXPECT_TRUE(copy_of(reader.peek()) == sent);
  reader.skip(100);
  EXPECT_TRUE(drain() == copy_of(ConstBytes(sent).subspan(100)));
  EXPECT_EQ(writer.reserve(sent.size()), nullptr) << "it would reach past the ring's end";
  EXPECT_NE(writer.reserve(100), nullptr);
}

TEST_F(SmallRing, ALengthBeyondTheRingIsCorruptionForGood) {
  const Buffer sent = random_bytes(8);
  write(sent, 0, sent.size());
  ring.length_at(Ring::line).store(capacity - Ring::line - Ring::length_bytes + 1);
  EXPECT_TRUE(drain() == sent);
  EXPECT_TRUE(reader.corrupt());
  ring.length_at(Ring::line).store(1);
  EXPECT_TRUE(drain().empty());
}

TEST_F(SmallRing, TheWriterIgnoresAReaderThatClaimsToBeAheadOfIt) {
  fill(random_bytes(2 * capacity));
  control.consumed = 100 * capacity;
  EXPECT_FALSE(writer.writable());
}

TEST_F(SmallRing, CarriesAStreamBetweenTwoThreads) {
  const Buffer sent = random_bytes(128 * capacity);
  // A short sleep lets the other thread run even where a yield would cost a time slice.
  const auto moved_or_pause = [](std::size_t moved) {
    if (moved == 0) std::this_thread::sleep_for(1us);
    return moved;
  };
  const std::jthread sender([&] {
    for (std::size_t at = 0; at < sent.size();) at += moved_or_pause(write(sent, at, 1 + at % 301));
  });
  Buffer got(sent.size());
  for (std::size_t at = 0; at < got.size();) {
    at += moved_or_pause(reader.read(Bytes(got).subspan(at)));
  }
  EXPECT_TRUE(got == sent);
}

TEST(RingCopy, CopiesExactlyItsBytesAtAnyAlignment) {
  std::vector<unsigned char> source(2048);
  for (std::size_t i = 0; i < source.size(); ++i)
    source[i] = static_cast<unsigned char>(1 + i % 251);
  for (const Stores stores : {Stores::cached, Stores::streaming}) {
    for (const std::size_t size : {0, 1, 511, 512, 577, 1900}) {
      for (std::size_t offset = 0; offset <= 64; ++offset) {
        std::vector<unsigned char> target(source.size());
        std::vector<unsigned char> expected = target;
        std::memcpy(&expected[offset], &source[offset % 7], size);
        copy_lines(reinterpret_cast<std::byte*>(&target[offset]),
                   reinterpret_cast<const std::byte*>(&source[offset % 7]), size, stores);
        ASSERT_TRUE(target == expected) << size << " at " << offset;
      }
    }
  }
}

/// Writes a period's records, and returns how many of them streamed.
unsigned streamed_in_a_period(StoreChoice& choice, Duration cached, Duration streaming) {
  unsigned count = 0;
  for (unsigned i = 0; i < StoreChoice::period; ++i) {
    const StoreChoice::Pick pick = choice.next();
    count += pick.stores == Stores::streaming ? 1 : 0;
    if (pick.timed) choice.took(pick.stores == Stores::cached ? cached : streaming);
  }
  return count;
}

TEST(RingCopy, StreamsOnlyWhileCachedStoresAreSlower) {
  StoreChoice choice;
  EXPECT_EQ(streamed_in_a_period(choice, 1ms, 1us), 1U) << "one interrupt changes nothing";
  EXPECT_EQ(streamed_in_a_period(choice, 1100ns, 1us), 1U);
  for (int i = 0; i < 3; ++i) streamed_in_a_period(choice, 6us, 1us);
  EXPECT_EQ(streamed_in_a_period(choice, 6us, 1ms), StoreChoice::period - 1);
  streamed_in_a_period(choice, 1us, 1us);
  EXPECT_EQ(streamed_in_a_period(choice, 1us, 1us), 1U);
}

// The times are those of a Zen 5, with a source that is in no cache.
TEST(RingCopy, ASlowSourceDoesNotHideThatTheCoresAreApart) {
  const auto streamed_once_settled = [](Duration cached, Duration streaming) {
    StoreChoice choice;
    for (int i = 0; i < 3; ++i) streamed_in_a_period(choice, cached, streaming);
    return streamed_in_a_period(choice, cached, streaming);
  };
  EXPECT_EQ(streamed_once_settled(2000ns, 1420ns), StoreChoice::period - 1) << "two chiplets";
  EXPECT_EQ(streamed_once_settled(1160ns, 1420ns), 1U) << "one chiplet";
}

}  // namespace
}  // namespace manyworld::detail
