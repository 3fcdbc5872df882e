// Blocks: their runs, copies and overlap against brute force, and what refuses them.
#include "manyworld/blocks.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "manyworld/copier.hpp"
#include "manyworld/error.hpp"
#include "protocol/payload_cursor.hpp"

namespace manyworld::detail {
namespace {

using Numbers = std::vector<std::int64_t>;

Tensor own_positions(std::int64_t count) {
  Tensor storage = Tensor::empty({count}, int64);
  std::iota(storage.values<std::int64_t>().begin(), storage.values<std::int64_t>().end(), 0);
  return storage;
}

/// Some blocks of a storage, and where in it their elements are, in row-major order.
struct Sample {
  Tensor handle;
  Numbers positions;
};

Numbers positions_of(const Tensor& storage, const Tensor& pool, const Numbers& index,
                     std::size_t dim) {
  Numbers positions{static_cast<std::int64_t*>(pool.data()) -
                    static_cast<std::int64_t*>(storage.data())};
  for (std::size_t d = 0; d < pool.shape().size(); ++d) {
    Numbers along(static_cast<std::size_t>(pool.shape()[d]));
    std::iota(along.begin(), along.end(), 0);
    Numbers next;
    for (const std::int64_t start : positions) {
      for (const std::int64_t i : d == dim ? index : along) {
        next.push_back(start + i * pool.strides()[d]);
      }
    }
    positions = next;
  }
  return positions;
}

class RandomBlocks {
 public:
  static constexpr std::int64_t storage_size = 20'000;

  explicit RandomBlocks(unsigned seed) : random_(seed) {}

  std::int64_t below(std::int64_t limit) {
    return std::uniform_int_distribution<std::int64_t>(0, limit - 1)(random_);
  }

  Shape shape() {
    Shape sizes(static_cast<std::size_t>(1 + below(3)));
    for (std::int64_t& size : sizes) size = 1 + below(4);
    return sizes;
  }

  /// Blocks of that shape, in `pools` pools that are laid out alike and may be permuted, padded or
  /// reversed.
  std::vector<Sample> in(const Tensor& storage, Shape sizes, std::int64_t pools, bool repeats) {
    const auto dim = static_cast<std::size_t>(below(std::ssize(sizes)));
    const auto count = static_cast<std::size_t>(sizes[dim]);
    sizes[dim] += below(3);
    Numbers index(static_cast<std::size_t>(sizes[dim]));
    std::iota(index.begin(), index.end(), 0);
    if (below(3) != 0) std::shuffle(index.begin(), index.end(), random_);
    index.resize(count);
    if (repeats) index.back() = index.front();

    std::vector<std::size_t> order(sizes.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (below(2) == 0) std::shuffle(order.begin(), order.end(), random_);
    Strides strides(sizes.size());
    std::int64_t step = 1;
    for (const std::size_t d : order) {
      if (below(3) == 0) step *= 3;
      strides[d] = below(8) == 0 ? -step : step;
      step *= sizes[d];
    }
    std::vector<Tensor> views;
    views.reserve(static_cast<std::size_t>(pools));
    for (std::int64_t i = 0; i < pools; ++i) {
      views.push_back(storage.view(sizes, strides, storage_size / 2 + below(12)));
    }
    const std::vector<Tensor> handles = blocks(views, index, static_cast<int>(dim));
    std::vector<Sample> samples;
    samples.reserve(views.size());
    for (std::size_t i = 0; i < views.size(); ++i) {
      samples.push_back({handles[i], positions_of(storage, views[i], index, dim)});
    }
    return samples;
  }

 private:
  std::mt19937 random_;
};

TEST(Blocks, ACursorAndACopyFindTheirElements) {
  const Tensor storage = own_positions(RandomBlocks::storage_size);
  for (unsigned seed = 0; seed < 500; ++seed) {
    RandomBlocks random(seed);
    const Shape shape = random.shape();
    const Sample from = random.in(storage, shape, 1, seed % 4 == 0).front();
    ASSERT_TRUE(std::ranges::equal(from.handle.clone().values<std::int64_t>(), from.positions))
        << "seed " << seed;

    std::vector<std::byte> walked;
    std::vector<Bytes> room(3);
    for (PayloadCursor cursor; cursor.passed() != from.handle.nbytes();) {
      const auto limit = static_cast<std::size_t>(1 + random.below(100));
      for (const Bytes run : cursor.peek_many({&from.handle, 1}, limit, room)) {
        walked.insert(walked.end(), run.begin(), run.end());
      }
      cursor.advance(walked.size() - cursor.passed());
    }
    ASSERT_TRUE(std::ranges::equal(walked, std::as_bytes(std::span(from.positions)))) << seed;

    const Tensor target = Tensor::zeros({RandomBlocks::storage_size}, int64);
    const Sample to = random.in(target, shape, 1, false).front();
    to.handle.copy_from(from.handle);
    Numbers expected(RandomBlocks::storage_size);
    for (std::size_t i = 0; i < to.positions.size(); ++i) {
      expected[static_cast<std::size_t>(to.positions[i])] = from.positions[i];
    }
    ASSERT_TRUE(std::ranges::equal(target.values<std::int64_t>(), expected)) << "seed " << seed;
  }
}

TEST(Blocks, OverlapIsExact) {
  const Tensor storage = own_positions(RandomBlocks::storage_size);
  constexpr unsigned seeds = 3000;
  unsigned overlapping = 0;
  for (unsigned seed = 0; seed < seeds; ++seed) {
    RandomBlocks random(seed);
    std::vector<Tensor> handles;
    Numbers positions;
    for (unsigned calls = 1 + seed % 3 / 2; calls != 0; --calls) {
      const Shape shape = random.shape();
      for (const Sample& sample : random.in(storage, shape, 1 + seed % 2, seed % 11 == 0)) {
        handles.push_back(sample.handle);
        positions.insert(positions.end(), sample.positions.begin(), sample.positions.end());
      }
    }
    const bool expected = std::set(positions.begin(), positions.end()).size() != positions.size();
    ASSERT_EQ(overlaps(handles), expected) << "seed " << seed;
    overlapping += expected ? 1 : 0;
  }
  EXPECT_GT(overlapping, seeds / 5);
  EXPECT_LT(overlapping, seeds - seeds / 5);
}

TEST(Blocks, AdjacentOnesAreOneRunUnlessThePoolIsPadded) {
  const Tensor storage = own_positions(80);
  const Numbers index{4, 5, 6, 1, 2};
  const Tensor dense = blocks(storage.view({8, 10}), index);
  EXPECT_EQ(run_at(dense, 0).size(), 240U);
  EXPECT_EQ(run_at(dense, 88).size(), 152U);
  EXPECT_EQ(run_at(dense, 240).size(), 160U);
  EXPECT_EQ(run_at(blocks(storage.view({8, 9}, {10, 1}), index), 0).size(), 72U);
}

TEST(Blocks, ARepeatIsFoundAmongSparseNumbers) {
  std::byte unused{};
  const Tensor pool = Tensor::borrow(&unused, {1'000'000'000'000}, uint8);
  const Tensor distinct = blocks(pool, Numbers{999'999'999'999, 0, 7});
  const Tensor repeated = blocks(pool, Numbers{999'999'999'999, 0, 999'999'999'999});
  EXPECT_FALSE(overlaps({&distinct, 1}));
  EXPECT_TRUE(overlaps({&repeated, 1}));
}

TEST(Blocks, WhatCannotHandleThemRefusesThem) {
  const auto is_refused = [](const auto& call) {
    try {
      static_cast<void>(call());
    } catch (const Exception& error) {
      return error.code() == Errc::invalid_argument;
    }
    return false;
  };
  const Tensor pool = own_positions(4);
  const Tensor some = blocks(pool, Numbers{2, 2});
  EXPECT_EQ(to_string(some), "blocks(int64[2])");
  EXPECT_EQ(to_string(TensorCopier(0).copy(some)), "tensor([2, 2])");
  EXPECT_TRUE(is_refused([&] { return some.bytes(); }));
  EXPECT_TRUE(is_refused([&] { return some.view({1}); }));
  EXPECT_TRUE(is_refused([&] { some.copy_from(own_positions(2)); }));
  EXPECT_TRUE(is_refused([&] { return blocks(some, Numbers{0}); }));
  EXPECT_TRUE(is_refused([&] { return blocks(Tensor(), Numbers{}); }));
  EXPECT_TRUE(is_refused([&] { return blocks(pool, Numbers{4}); }));
  EXPECT_TRUE(is_refused([&] { return blocks(pool, Numbers{-1}); }));
  EXPECT_TRUE(is_refused([&] { return blocks(pool, Numbers{0}, 1); }));
  EXPECT_TRUE(is_refused([&] { return blocks(Tensor::zeros({}), Numbers{}); }));
  EXPECT_TRUE(is_refused([&] {
    return blocks(Tensor::empty({4, 2}, DType{DTypeCode::signed_int, 4, 1}), Numbers{0});
  }));
}

}  // namespace
}  // namespace manyworld::detail
