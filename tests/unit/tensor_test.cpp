// Tensors: layouts, views, ownership and printing; overlap and strided copies against brute force.
#include <gtest/gtest.h>

#include <array>
#include <limits>
#include <numeric>
#include <random>
#include <set>

#include "core/buffer_pool.hpp"
#include "core/layout.hpp"

namespace manyworld::detail {
namespace {

constexpr std::int64_t huge = std::numeric_limits<std::int64_t>::max();
constexpr DType int4{DTypeCode::signed_int, 4};

template <class F>
bool refused(F call) {
  try {
    static_cast<void>(call());
  } catch (const Exception& error) {
    return error.code() == Errc::invalid_argument;
  }
  return false;
}

Tensor counting(const Shape& shape) {
  Tensor tensor = Tensor::empty(shape, int64);
  const auto values = tensor.values<std::int64_t>();
  std::iota(values.begin(), values.end(), 0);
  return tensor;
}

TEST(Tensor, ANewOneIsRowMajor) {
  const Tensor tensor = Tensor::zeros({2, 3, 4}, int16);
  EXPECT_TRUE(std::ranges::equal(tensor.strides(), Strides{12, 4, 1}));
  EXPECT_EQ(tensor.numel(), 24);
  EXPECT_EQ(tensor.nbytes(), 48U);
  EXPECT_EQ(tensor.spec(), (TensorSpec{{2, 3, 4}, int16}));
  EXPECT_EQ(std::ranges::count(tensor.values<std::int16_t>(), 0), 24);
}

TEST(Tensor, MemoryIsAlignedAtEverySize) {
  constexpr auto pooled = static_cast<std::int64_t>(BufferPool::smallest);
  for (const std::int64_t size : Shape{1, 63, 64, 65, pooled - 1, pooled}) {
    const Tensor tensor = Tensor::zeros({size}, uint8);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.data()) % 64, 0U) << size;
  }
}

TEST(Tensor, AScalarHasOneElementAndAZeroDimensionNone) {
  EXPECT_EQ(Tensor::empty({}).nbytes(), 4U);
  const Tensor empty = Tensor::borrow(nullptr, {3, 0}, float32, {7, 7});
  EXPECT_TRUE(empty.is_contiguous());
  EXPECT_TRUE(empty.clone().bytes().empty());
}

TEST(Tensor, TheStrideOfADimensionOfOneDoesNotMatter) {
  EXPECT_TRUE(counting({6}).view({2, 1, 3}, {3, huge, 1}).is_contiguous());
  EXPECT_FALSE(counting({6}).view({2, 3}, {1, 2}).is_contiguous());
}

TEST(Tensor, SubByteElementsArePackedAndMustBeContiguous) {
  const Tensor tensor = Tensor::zeros({5}, int4);
  EXPECT_EQ(tensor.clone().nbytes(), 3U);
  EXPECT_EQ(Tensor::empty({3}, {DTypeCode::float6_e2m3fn, 6}).nbytes(), 3U);
  EXPECT_EQ(tensor.view({2, 2}).nbytes(), 2U);
  EXPECT_TRUE(refused([&] { return tensor.view({2}, {2}); }));
  EXPECT_TRUE(refused([&] { return tensor.view({2}, {}, 1); }));
  // Two lanes of four bits are a whole byte.
  EXPECT_EQ(Tensor::zeros({4}, {DTypeCode::signed_int, 4, 2}).view({2}, {2}).nbytes(), 2U);
}

TEST(Tensor, ShapesThatMakeNoSenseAreRefused) {
  for (const Shape& shape :
       {Shape{-1}, Shape{0, -1}, Shape{huge}, Shape{huge, 2}, Shape{0, huge, huge},
        Shape{std::int64_t{1} << 32U, std::int64_t{1} << 32U}, Shape(max_dimensions + 1, 1)}) {
    EXPECT_TRUE(refused([&] { return Tensor::empty(shape); })) << testing::PrintToString(shape);
  }
  EXPECT_EQ(Tensor::empty(Shape(max_dimensions, 1)).numel(), 1);
  EXPECT_TRUE(refused([] { return Tensor::empty({1}, {DTypeCode::floating, 0}); }));
  EXPECT_TRUE(refused([] { return Tensor::empty({1}, {DTypeCode::floating, 32, 0}); }));
}

TEST(Tensor, BorrowingChecksTheMemoryAndTheStrides) {
  float value = 0;
  EXPECT_TRUE(refused([] { return Tensor::borrow(nullptr, {1}, float32); }));
  for (const Strides& strides : {Strides{1, 1}, Strides{huge}, Strides{-huge - 1}}) {
    EXPECT_TRUE(refused([&] { return Tensor::borrow(&value, {3}, float32, strides); }));
  }
}

TEST(Tensor, ViewsShareMemoryAndStayInsideIt) {
  const Tensor base = counting({2, 3});
  EXPECT_EQ(to_string(base.view({3, 2}, {1, 3})), "tensor([[0, 3], [1, 4], [2, 5]])");
  EXPECT_EQ(to_string(base.view({3}, {0}, 4)), "tensor([4, 4, 4])");
  const Tensor reversed = base.view({3}, {-2}, 5);
  EXPECT_EQ(to_string(reversed.view({2}, {-2}, -2)), "tensor([3, 1])");
  reversed.copy_from(Tensor::of<std::int64_t>({7, 8, 9}));
  EXPECT_EQ(to_string(base), "tensor([[0, 9, 2], [8, 4, 7]])");

  for (const std::int64_t offset : Shape{-1, 5, huge, -huge - 1}) {
    EXPECT_TRUE(refused([&] { return base.view({2}, {}, offset); })) << offset;
  }
  EXPECT_TRUE(refused([&] { return base.view({2}, {-1}); }));
  EXPECT_TRUE(refused([] { return Tensor::empty({0}).view({}); }));
}

TEST(Tensor, TheLastCopyOrViewReleasesTheOwner) {
  auto memory = std::make_shared<std::array<float, 4>>();
  const std::weak_ptr<void> watched = memory;
  Tensor tensor = Tensor::adopt(memory->data(), memory, {4}, float32);
  memory.reset();
  Tensor view = tensor.view({2});
  const Tensor clone = tensor.clone();
  tensor = {};
  EXPECT_FALSE(watched.expired());
  view = {};
  EXPECT_TRUE(watched.expired());
}

TEST(Tensor, ElementsAreOutOfReachUnlessTypeLayoutAndDeviceFit) {
  const Tensor base = counting({4});
  const Tensor remote = Tensor::borrow(base.data(), {4}, int64, {}, {DeviceType::cuda, 1});
  EXPECT_TRUE(refused([&] { return base.values<double>(); }));
  EXPECT_TRUE(refused([&] { return base.view({2}, {2}).bytes(); }));
  EXPECT_TRUE(refused([&] { return remote.bytes(); }));
  // For lack of a GPU, or else because the pointer is not to its memory.
  EXPECT_THROW(static_cast<void>(remote.clone()), Exception);
  EXPECT_TRUE(refused([] { return Tensor().bytes(); }));
  EXPECT_TRUE(refused([&] { base.copy_from(counting({2, 2})); }));
  EXPECT_TRUE(refused([&] { base.copy_from(Tensor::zeros({4}, float64)); }));
  EXPECT_EQ(to_string(remote), "tensor(int64[4] on cuda:1)");
}

TEST(Tensor, PrintsAsTorchDoes) {
  EXPECT_EQ(to_string(Tensor::of({1.F, -2.5F})), "tensor([1., -2.5])");
  EXPECT_EQ(to_string(Tensor::full({}, 3.F)), "tensor(3.)");
  EXPECT_EQ(to_string(Tensor::of({true, false})), "tensor([True, False])");
  EXPECT_EQ(to_string(Tensor::of<std::int8_t>({-128})), "tensor([-128], dtype=int8)");
  EXPECT_EQ(to_string(Tensor::of({1e300})), "tensor([1e+300], dtype=float64)");
  EXPECT_EQ(to_string(counting({100})), "tensor([0, 1, 2, ..., 97, 98, 99])");

  std::array<std::uint16_t, 4> bits{0x3c00, 0xc100, 0x7c00, 0x3fc0};
  EXPECT_EQ(to_string(Tensor::borrow(bits.data(), {3}, float16)),
            "tensor([1., -2.5, inf], dtype=float16)");
  EXPECT_EQ(to_string(Tensor::borrow(&bits[3], {1}, bfloat16)), "tensor([1.5], dtype=bfloat16)");
}

TEST(Tensor, PrintsItsSpecWhereItCannotPrintValues) {
  EXPECT_EQ(to_string(Tensor()), "tensor(undefined)");
  EXPECT_EQ(to_string(Tensor::empty({2, 0})), "tensor(float32[2, 0])");
  EXPECT_EQ(to_string(Tensor::empty({2}, {DTypeCode::signed_int, 8, 4})), "tensor(int8x4[2])");
}

/// Seeded layouts inside one block of random bytes.
class Layouts {
 public:
  explicit Layouts(unsigned seed) : random_(seed) {
    const auto lanes = static_cast<std::uint16_t>(between(1, 8));
    dtype_ = {DTypeCode::unsigned_int, 8, lanes};
    memory.resize(2 * middle * lanes);
    for (std::byte& byte : memory) byte = static_cast<std::byte>(random_());
  }

  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(high - low + 1));
  }

  Shape shape() {
    Shape sizes(static_cast<std::size_t>(between(0, 4)));
    for (std::int64_t& size : sizes) size = between(0, 30) == 0 ? 0 : between(1, 3);
    return sizes;
  }

  /// Half of the strides are row-major, so that runs of several dimensions occur.
  Tensor tensor(const Shape& sizes) {
    Strides strides(sizes.size());
    std::int64_t dense = 1;
    for (std::size_t d = sizes.size(); d-- > 0; dense *= sizes[d]) {
      strides[d] = between(0, 1) == 0 ? dense : between(-12, 12);
    }
    std::byte* const start = &memory[middle * dtype_.lanes] + between(-20, 20) * dtype_.lanes;
    return Tensor::borrow(start, sizes, dtype_, strides);
  }

  /// Where in `memory` each of the tensor's bytes is, in row-major order.
  [[nodiscard]] std::vector<std::size_t> places(const Tensor& tensor) const {
    std::vector<std::size_t> all;
    for (std::int64_t element = 0; element < tensor.numel(); ++element) {
      std::int64_t at = static_cast<const std::byte*>(tensor.data()) - memory.data();
      std::int64_t rest = element;
      for (std::size_t d = tensor.shape().size(); d-- > 0; rest /= tensor.shape()[d]) {
        at += rest % tensor.shape()[d] * tensor.strides()[d] * dtype_.lanes;
      }
      for (int i = 0; i < dtype_.lanes; ++i) all.push_back(static_cast<std::size_t>(at + i));
    }
    return all;
  }

  std::vector<std::byte> memory;

 private:
  static constexpr std::size_t middle = 160;

  std::mt19937 random_;
  DType dtype_;
};

bool has_repeats(const std::vector<std::size_t>& places) {
  return std::set(places.begin(), places.end()).size() != places.size();
}

TEST(Layout, OverlapIsExact) {
  constexpr unsigned seeds = 2000;
  unsigned overlapping = 0;
  for (unsigned seed = 0; seed < seeds; ++seed) {
    Layouts layouts(seed);
    std::vector<Tensor> tensors;
    std::vector<std::size_t> places;
    for (std::int64_t count = layouts.between(1, 3); count > 0; --count) {
      tensors.push_back(layouts.tensor(layouts.shape()));
      std::ranges::copy(layouts.places(tensors.back()), std::back_inserter(places));
    }
    ASSERT_EQ(overlaps(tensors), has_repeats(places)) << "seed " << seed;
    overlapping += overlaps(tensors) ? 1 : 0;
  }
  EXPECT_GT(overlapping, seeds / 5);
  EXPECT_LT(overlapping, seeds - seeds / 5);
}

TEST(Layout, AStridedCopyMovesEveryElementAndTouchesNothingElse) {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    Layouts target(seed);
    Layouts source(seed);
    std::ranges::fill(target.memory, std::byte{0});
    const Shape shape = source.shape();
    const Tensor from = source.tensor(shape);
    const Tensor to = target.tensor(shape);
    const std::vector<std::size_t> read = source.places(from);
    const std::vector<std::size_t> written = target.places(to);
    if (has_repeats(written)) continue;

    std::vector<std::byte> expected = target.memory;
    for (std::size_t i = 0; i < read.size(); ++i) expected[written[i]] = source.memory[read[i]];
    copy_elements(to, from);
    ASSERT_TRUE(target.memory == expected) << "seed " << seed;
  }
}

}  // namespace
}  // namespace manyworld::detail
