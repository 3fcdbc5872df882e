// Scattered blocks as sources and destinations, and messages of very many tensors.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "conformance/suite.hpp"

namespace manyworld::test {
namespace {

using BlockNumbers = std::vector<std::int64_t>;

/// `count` different numbers below `total`, of which the first few are adjacent.
BlockNumbers some_blocks(std::int64_t count, std::int64_t total, unsigned seed) {
  BlockNumbers index(static_cast<std::size_t>(total));
  std::iota(index.begin(), index.end(), 0);
  std::shuffle(index.begin() + count / 4, index.end(), std::mt19937(seed));
  index.resize(static_cast<std::size_t>(count));
  return index;
}

/// Calls `visit(row, position)` for each row that `index` names in a CPU pool [2, blocks, bytes].
template <class F>
void visit_rows(const Tensor& pool, const BlockNumbers& index, F&& visit) {
  const auto bytes = static_cast<std::size_t>(pool.shape()[2]);
  std::size_t position = 0;
  for (const std::int64_t half : {0, 1}) {
    for (const std::int64_t block : index) {
      const auto row = static_cast<std::size_t>(half * pool.shape()[1] + block);
      visit(pool.bytes().subspan(row * bytes, bytes), position);
      position += bytes;
    }
  }
}

// These two share no code with the library's blocks.

Tensor gathered(const Tensor& pool, const BlockNumbers& index) {
  Tensor rows = Tensor::empty({2, std::ssize(index), pool.shape()[2]}, uint8);
  visit_rows(pool.to({}), index, [&](std::span<std::byte> row, std::size_t position) {
    std::memcpy(&rows.bytes()[position], row.data(), row.size());
  });
  return rows.to(pool.device());
}

Tensor scattered(const Tensor& pool, const BlockNumbers& index, const Tensor& rows) {
  const Tensor result = pool.to({});
  const Tensor values = rows.to({});
  visit_rows(result, index, [&](std::span<std::byte> row, std::size_t position) {
    std::memcpy(row.data(), &values.bytes()[position], row.size());
  });
  return result.to(pool.device());
}

TEST_P(Conformance, BlocksReachOtherBlocksWhetherTheReceiveComesFirstOrLast) {
  const auto [host, member] = form_pair(options());
  struct Size {
    std::int64_t count;
    std::int64_t bytes;
  };
  // No block, runs that are packed, one batch of frames, one inlined message, more runs than one
  // system call takes, and runs longer than a step of a link.
  for (const auto [count, bytes] :
       {Size{0, 200}, {5, 3}, {4, 130}, {9, 1000}, {1500, 129}, {2, 600'001}}) {
    for (const bool receive_first : {true, false}) {
      const Tensor from = patterned({2, count + 2, bytes}, uint8, 1);
      const Tensor to = patterned({2, count + 1, bytes}, uint8, 2);
      const BlockNumbers taken = some_blocks(count, count + 2, 1);
      const BlockNumbers given = some_blocks(count, count + 1, 2);
      const Tensor expected = scattered(to, given, gathered(from, taken));
      const std::vector<Tensor> buffers{blocks(to, given, 1), blank(small)};

      Work<Message> receive;
      if (receive_first) receive = host.recv_into(buffers, 1);
      Work<void> send = member.send({blocks(from, taken, -2), numbered(3)}, 0);
      if (!receive_first) {
        await_queued(host, 1, 1);
        receive = host.recv_into(buffers, 1);
      }
      EXPECT_TRUE(finish(receive).tensors.at(0).is_blocks());
      finish(send);
      EXPECT_TRUE(same_values(to, expected)) << count << " blocks of " << bytes;
      EXPECT_EQ(number_in(buffers[1]), 3);
    }
  }
}

TEST_P(Conformance, APoolCanBeRefilledOnceTheSendOfItsBlocksIsDropped) {
  const auto [host, member] = form_pair(options());
  const BlockNumbers index = some_blocks(300, 310, 1);
  for (const bool in_mid_transfer : {true, false}) {
    const Tensor pool = patterned({2, 310, 5000}, uint8, 1);
    const Tensor expected = gathered(pool, index);
    Work<Message> receive;
    if (in_mid_transfer) receive = host.recv(1);
    (void)member.send(blocks(pool, index, 1), 0);
    fill_bytes(pool, 0);
    if (!in_mid_transfer) receive = host.recv(1);
    EXPECT_TRUE(same_values(finish(receive).tensors.at(0), expected));
  }
}

TEST_P(Conformance, ARecvIntoBlocksThatIsDroppedFreesThemAndLosesNothing) {
  const auto [host, member] = form_pair(options());
  const BlockNumbers index = some_blocks(600, 610, 1);
  const Tensor pool = patterned({2, 610, 5000}, uint8, 1);
  const Tensor sent = patterned({2, 600, 5000}, uint8, 2);
  // A receive that has ended before the drop keeps its message, so it may take several tries.
  until([&, &receiver = host, &sender = member] {
    sender.send(sent, 0).detach();
    sender.send(numbered(3), 0).detach();
    await_queued(receiver, 1, 2);
    (void)receiver.recv_into(blocks(pool, index, 1), 1);
    fill_bytes(pool, 0);
    const Tensor next = finish(receiver.recv(1)).tensors.at(0);
    if (next.nbytes() == small) return false;
    EXPECT_TRUE(same_values(next, sent));
    EXPECT_EQ(number_in(receiver.recv(1)), 3);
    return true;
  });
  EXPECT_TRUE(all_bytes_are(pool, 0));
}

TEST_P(Conformance, BadBlocksAreRefusedWithNoneWrittenAndTheMessageStaysQueued) {
  const auto [host, member] = form_pair(options());
  const Tensor sent = patterned({2, 2, 200}, uint8, 1);
  const Tensor pool = patterned({2, 4, 200}, uint8, 2);
  const Tensor before = pool.clone();
  Work<void> send = member.send(sent, 0);
  const Error repeat = failure(host.recv_into(blocks(pool, BlockNumbers{3, 3}, 1), 1));
  EXPECT_TRUE(is(repeat, Errc::invalid_argument));
  EXPECT_TRUE(contains(repeat.cause, "block 3 is repeated"));
  const Tensor narrow = pool.view({2, 4, 150}, {800, 200, 1});
  EXPECT_TRUE(
      is(failure(host.recv_into(blocks(narrow, BlockNumbers{0, 1}, 1), 1)), Errc::mismatch));
  EXPECT_TRUE(same_values(pool, before));
  EXPECT_TRUE(same_values(finish(host.recv(1)).tensors.at(0), sent));
  finish(send);
}

TEST_P(Conformance, VeryManyTensorsArriveInOneAllocationThatAnyOfThemKeeps) {
  const auto [host, member] = form_pair(options());
  const std::ptrdiff_t alignment = payload_device().type == DeviceType::cpu ? 64 : 256;
  for (const std::size_t bytes : {std::size_t{10}, 2 * kib + 1}) {
    std::vector<Tensor> sent;
    sent.reserve(70);
    for (int i = 0; i < 70; ++i) sent.push_back(numbered(i, bytes));
    Work<void> send = member.send(sent, 0);
    std::vector<Tensor> got = finish(host.recv(1)).tensors;
    finish(send);
    const auto address = [&](std::size_t i) {
      return reinterpret_cast<std::intptr_t>(got[i].data());
    };
    const std::ptrdiff_t room = (static_cast<std::ptrdiff_t>(bytes) / alignment + 1) * alignment;
    ASSERT_EQ(got.size(), sent.size());
    for (std::size_t i = 0; i < got.size(); ++i) {
      EXPECT_EQ(number_in(got[i]), i);
      EXPECT_EQ(address(i) % alignment, 0);
      EXPECT_EQ(address(i) - address(0), static_cast<std::ptrdiff_t>(i) * room);
    }
    const Tensor kept = got[5];
    got.clear();
    std::ranges::reverse(sent);
    send = member.send(sent, 0);
    EXPECT_EQ(number_in(finish(host.recv(1)).tensors.at(5)), 64);
    finish(send);
    EXPECT_EQ(number_in(kept), 5);
  }
}

class BlocksInCollectives : public WorldTest {};

TEST_F(BlocksInCollectives, TheyAreReadAndWrittenLikeStridedTensors) {
  const auto [host, member] = form_pair(options());
  const Tensor one = Tensor::of<std::int32_t>({1, 2, 3, 4});
  const Tensor other = Tensor::of<std::int32_t>({10, 20, 30, 40});
  Work<void> work = host.all_reduce(blocks(one, BlockNumbers{3, 1}));
  finish(member.all_reduce(blocks(other, BlockNumbers{0, 1})));
  finish(work);
  EXPECT_TRUE(same_values(one, Tensor::of<std::int32_t>({1, 22, 3, 14})));
  EXPECT_TRUE(same_values(other, Tensor::of<std::int32_t>({14, 22, 30, 40})));
}

}  // namespace
}  // namespace manyworld::test
