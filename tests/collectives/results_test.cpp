// What collectives compute: every kind, dtype, operator and backend against the reference.
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <set>

#include "collectives/reference.hpp"
#include "support/fixture.hpp"

namespace manyworld::test {
namespace {

const std::vector<std::string> kinds{"all_reduce", "broadcast",      "all_to_all", "reduce",
                                     "gather",     "reduce_scatter", "all_gather", "scatter"};

bool reduces(const std::string& kind) { return kind.find("reduce") != std::string::npos; }

/// One collective with random arguments, made on every rank and checked on every rank.
class Trial {
 public:
  Trial(const std::vector<World>& ranks, Device device, std::mt19937_64& random)
      : ranks_(ranks),
        device_(device),
        random_(random),
        root_(static_cast<int>(pick(ranks.size()))) {}

  void run(const std::string& kind, DType dtype, ReduceOp op, std::int64_t count) {
    SCOPED_TRACE(kind + " of " + std::to_string(count) + " x " + to_string(dtype) + ", " +
                 std::string(to_string(op)) + ", root " + std::to_string(root_));
    dtype_ = dtype;
    op_ = op;
    const std::size_t size = ranks_.size();
    const bool lists = kind == "scatter" || kind == "reduce_scatter" || kind == "all_to_all";
    // What each rank has for each other, and how much of it.
    std::vector<std::vector<Period>> given(size);
    std::vector<std::vector<std::int64_t>> counts(size, std::vector(size, count));
    for (std::size_t from = 0; from < size; ++from) {
      for (std::size_t to = 0; to < size; ++to) {
        given[from].push_back(to == 0 || lists ? random_period(dtype, op, random_)
                                               : given[from][0]);
        if (kind == "all_to_all" && pick(3) == 0) counts[from][to] = count * pick(3) / 3;
      }
    }

    std::vector<Work<void>> works;
    const auto root = static_cast<std::size_t>(root_);
    Period total;
    for (std::size_t rank = 0; rank < size; ++rank) {
      const World& world = ranks_[rank];
      if (reduces(kind) && (rank == 0 || lists)) {
        std::vector<Period> parts;
        parts.reserve(size);
        for (std::size_t from = 0; from < size; ++from) parts.push_back(given[from][rank]);
        total = reduced(parts, dtype, op);
      }
      const Period& own = given[rank][0];
      const bool is_root = rank == root;
      std::vector<Tensor> inputs;
      std::vector<Tensor> outputs;
      for (std::size_t peer = 0; peer < size; ++peer) {
        if (lists && (is_root || kind != "scatter")) {
          inputs.push_back(tensor(rank, counts[rank][peer], given[rank][peer], given[rank][peer]));
        }
        if (kind == "all_gather" || kind == "all_to_all" || (kind == "gather" && is_root)) {
          outputs.push_back(tensor(rank, counts[peer][rank], junk(), given[peer][rank]));
        }
      }
      const auto single = [&](const Period& before, const Period& after) {
        return tensor(rank, count, before, after);
      };
      if (kind == "broadcast") works.push_back(world.broadcast(single(own, given[root][0]), root_));
      if (kind == "reduce")
        works.push_back(world.reduce(single(own, is_root ? total : own), root_, op));
      if (kind == "all_reduce") works.push_back(world.all_reduce(single(own, total), op));
      if (kind == "gather") works.push_back(world.gather(single(own, own), outputs, root_));
      if (kind == "all_gather") works.push_back(world.all_gather(single(own, own), outputs));
      if (kind == "scatter")
        works.push_back(world.scatter(inputs, single(junk(), given[root][rank]), root_));
      if (kind == "reduce_scatter")
        works.push_back(world.reduce_scatter(inputs, single(junk(), total), op));
      if (kind == "all_to_all") works.push_back(world.all_to_all(inputs, outputs));
    }
    ASSERT_EQ(works.size(), size);
    finish(works);
    for (const Expectation& each : expectations_) {
      ASSERT_EQ(difference(each.tensor, each.period, op == ReduceOp::average), "")
          << "at rank " << each.rank;
    }
  }

 private:
  struct Expectation {
    std::size_t rank;
    Tensor tensor;
    Period period;
  };

  std::int64_t pick(std::size_t choices) { return static_cast<std::int64_t>(random_() % choices); }
  const Period& junk() {
    if (junk_.empty()) junk_ = random_period(dtype_, op_, random_);
    return junk_;
  }

  /// Now and then a small one is strided.
  Tensor tensor(std::size_t rank, std::int64_t count, const Period& before, const Period& after) {
    const bool own_gpu = ranks_[rank].status().backend == Backend::nccl;
    const Device device = own_gpu ? cuda(static_cast<int>(rank) % gpu_count().value()) : device_;
    const bool strided = count < 20'000 && pick(8) == 0;
    Tensor made = strided ? Tensor::empty({count * 2}, dtype_, device).view({count}, {2})
                          : Tensor::empty({count}, dtype_, device);
    fill_with(made, before);
    expectations_.push_back({rank, made, after});
    return made;
  }

  const std::vector<World>& ranks_;
  const Device device_;
  std::mt19937_64& random_;
  const int root_;
  DType dtype_;
  ReduceOp op_ = ReduceOp::sum;
  Period junk_;
  std::vector<Expectation> expectations_;
};

/// With MANYWORLD_TEST_FULL set, every combination is tried and not a seeded share of them.
bool full() { return std::getenv("MANYWORLD_TEST_FULL") != nullptr; }

class CollectiveResults : public WorldTest,
                          public ::testing::WithParamInterface<std::tuple<RouteCase, int>> {
 protected:
  [[nodiscard]] RouteCase route() const override { return std::get<0>(GetParam()); }
  [[nodiscard]] static int size() { return std::get<1>(GetParam()); }
  [[nodiscard]] Device device() const { return route().on_gpu ? cuda(0) : Device{}; }

  std::mt19937_64 random{static_cast<std::uint64_t>(size()) * 1000 + route().name.size() +
                         static_cast<std::uint64_t>(route().backend) * 100};
};

TEST_P(CollectiveResults, EqualTheReference) {
  const std::vector<World> ranks = form(options(size()));
  // Around the sizes at which payloads leave their entries, and reductions take several chunks.
  const std::vector<std::size_t> sizes{0,        16,
                                       16,       1000,
                                       1000,     1000,
                                       32 * kib, 32 * kib + 16,
                                       70 * kib, 4800 * kib / ranks.size() / ranks.size()};
  const bool thin = !full() && (sanitized || route().on_gpu || size() > 3);
  for (const std::string& kind : kinds) {
    for (const DType dtype : usual_dtypes()) {
      std::vector<ReduceOp> ops = reduces(kind) ? operators_of(dtype) : std::vector{ReduceOp::sum};
      if (thin && !ops.empty()) ops = {ops[random() % ops.size()]};
      if (thin && (sanitized || route().on_gpu) && random() % 4 != 0) continue;
      for (const ReduceOp op : ops) {
        const std::size_t count = sizes[random() % sizes.size()] / (dtype.bits / 8U);
        ASSERT_NO_FATAL_FAILURE(
            Trial(ranks, device(), random)
                .run(kind, dtype, op,
                     static_cast<std::int64_t>(count - random() % 2 * (count > 1))));
      }
    }
  }
  if (size() == 1) return;
  const std::map<Route, RouteBytes> bytes = status_of(ranks[0], 1).counters.bytes;
  // Ranks that share one GPU cannot use NCCL, and go through the host.
  const Route expected = route().payload == Route::cuda_ipc ? route().link : route().payload;
  EXPECT_TRUE(bytes.contains(expected));
  EXPECT_TRUE(route().on_gpu || bytes.size() == 1);
}

TEST_P(CollectiveResults, EqualItAt64MiB) {
  const std::vector<World> ranks = form(options(size()));
  const std::size_t bytes = !full() && (sanitized || route().on_gpu) ? 4 * mib : 64 * mib;
  // Over the sizes of a route, every kind has its turn.
  const std::map<int, std::set<std::size_t>> turns{
      {1, {0, 2}}, {2, {0, 4, 7}}, {3, {1, 3}}, {5, {5, 6}}, {8, {2}}};
  for (std::size_t i = 0; i < kinds.size(); ++i) {
    if (!full() && !turns.at(size()).contains(i)) continue;
    const std::vector<DType> dtypes{float32, bfloat16, float16, int64};
    const DType dtype = dtypes[random() % dtypes.size()];
    const bool whole = kinds[i] == "all_reduce" || kinds[i] == "reduce" || kinds[i] == "broadcast";
    const std::size_t count = bytes / (dtype.bits / 8U) / (whole ? 1 : ranks.size());
    Trial(ranks, device(), random)
        .run(kinds[i], dtype, ReduceOp::sum, static_cast<std::int64_t>(count));
  }
}

std::vector<std::tuple<RouteCase, int>> every_setup() {
  std::vector<std::tuple<RouteCase, int>> setups;
  for (const RouteCase& route : every_route()) {
    for (const int size : {1, 2, 3, 5, 8}) setups.emplace_back(route, size);
  }
  for (const RouteCase& route : gpu_routes()) {
    for (const int size : {1, 2, 3, 5, 8}) {
      if (full() || route.name == "nccl" || size == 3) setups.emplace_back(route, size);
    }
  }
  return setups;
}

INSTANTIATE_TEST_SUITE_P(, CollectiveResults, ::testing::ValuesIn(every_setup()),
                         [](const auto& setup) {
                           return std::get<0>(setup.param).name + "_" +
                                  std::to_string(std::get<1>(setup.param));
                         });

class CollectiveValues : public RouteTest {};

TEST_P(CollectiveValues, AllReduceGivesEveryRankTheSameBits) {
  const std::vector<World> ranks = form(options(5));
  std::mt19937_64 random(5);
  for (const DType dtype : {float16, bfloat16, float32, float64}) {
    for (const std::int64_t count : {100, 100'000}) {
      std::vector<Tensor> tensors;
      std::vector<Work<void>> works;
      for (const World& world : ranks) {
        Period noise(251U * dtype.bits / 8);
        for (std::size_t at = 0; at < noise.size(); at += dtype.bits / 8) {
          round_into(&noise[at], dtype, std::lognormal_distribution(0.0, 2.0)(random));
        }
        fill_with(tensors.emplace_back(Tensor::empty({count}, dtype)), noise);
        works.push_back(world.all_reduce(tensors.back(), ReduceOp::average));
      }
      finish(works);
      for (const Tensor& tensor : tensors) {
        EXPECT_EQ(std::memcmp(tensor.data(), tensors[0].data(), tensor.nbytes()), 0);
      }
    }
  }
}

TEST_P(CollectiveValues, InputsMayShareMemoryWithOutputs) {
  const std::vector<World> ranks = form(options(3));
  for (const std::int64_t count : {5, 100'000}) {
    std::vector<Tensor> wholes;
    std::vector<Work<void>> works;
    for (const World& world : ranks) {
      const Tensor whole = wholes.emplace_back(Tensor::empty({3 * count}, int32));
      std::vector<Tensor> pieces;
      for (int i = 0; i < 3; ++i) {
        pieces.push_back(whole.view({count}, {}, i * count));
        std::ranges::fill(pieces.back().values<int>(), 10 * world.rank() + i);
      }
      // Each reads what the one before it wrote, though all are made at once.
      works.push_back(world.all_to_all(pieces, pieces));
      works.push_back(world.reduce_scatter(pieces, pieces[0], ReduceOp::sum));
      works.push_back(world.all_gather(pieces[0], pieces));
    }
    finish(works);
    for (const Tensor& whole : wholes) {
      for (int i = 0; i < 3; ++i) {
        EXPECT_EQ(std::ranges::count(whole.view({count}, {}, i * count).values<int>(), 30 * i + 3),
                  count);
      }
    }
  }
}

TEST_P(CollectiveValues, MessagesAndCollectivesDoNotMix) {
  const auto [zero, one] = form_pair(options());
  Work<Message> pending = zero.recv(1, {.tag = any_tag});
  Work<Message> from_inbox = owner(one).manager().recv_any();
  std::vector<Work<void>> works;
  std::vector<Tensor> sums;
  for (int step = 0; step < 20; ++step) {
    for (const World& world : {zero, one}) {
      sums.push_back(Tensor::full({step % 2 == 0 ? 1 : 300'000}, step));
      works.push_back(world.all_reduce(sums.back()));
    }
    if (step == 10) works.push_back(one.send(numbered(7, large), 0));
  }
  finish(works);
  EXPECT_EQ(number_in(pending), 7);
  EXPECT_FALSE(from_inbox.done());
  for (std::size_t i = 0; i < sums.size(); ++i) EXPECT_EQ(sums[i].values<int>().back(), i / 2 * 2);
}

INSTANTIATE_TEST_SUITE_P(, CollectiveValues, ::testing::ValuesIn(every_route()),
                         ::testing::PrintToStringParamName());

class CollectiveArithmetic : public WorldTest {};

TEST_F(CollectiveArithmetic, RoundsEveryHalfToTheNearestAndKeepsNaN) {
  const auto [zero, one] = form_pair(options());
  for (const DType dtype : {float16, bfloat16}) {
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::product, ReduceOp::min, ReduceOp::max}) {
      const Tensor left = Tensor::empty({65536}, dtype);
      const Tensor right = Tensor::empty({65536}, dtype);
      for (std::uint32_t i = 0; i < 65536; ++i) {
        static_cast<std::uint16_t*>(left.data())[i] = static_cast<std::uint16_t>(i);
        // Near neighbours as well as far ones, so that ties and subnormals come up.
        static_cast<std::uint16_t*>(right.data())[i] =
            static_cast<std::uint16_t>(i % 2 == 0 ? i + i % 1031 : i * 40503);
      }
      const Tensor result = left.clone();
      // The processor converts runs of eight, and the portable code what is left.
      const std::int64_t run = dtype == float16 && op == ReduceOp::sum ? 7 : 65536;
      for (std::int64_t first = 0; first < 65536; first += run) {
        const Shape shape{std::min(run, 65536 - first)};
        Work<void> other = one.reduce(right.view(shape, {}, first), 0, op);
        finish(zero.reduce(result.view(shape, {}, first), 0, op));
        finish(other);
      }
      for (std::size_t at = 0; at < result.nbytes(); at += 2) {
        const double a = value_of(&left.bytes()[at], dtype);
        const double b = value_of(&right.bytes()[at], dtype);
        double exact = op == ReduceOp::product ? a * b : a + b;
        if (op >= ReduceOp::min && !std::isnan(a) && !std::isnan(b)) {
          exact = op == ReduceOp::min ? std::min(a, b) : std::max(a, b);
        }
        std::array<std::byte, 2> nearest{};
        round_into(nearest.data(), dtype, static_cast<float>(exact));
        const double got = value_of(&result.bytes()[at], dtype);
        if (std::isnan(exact) ? std::isnan(got) : got == value_of(nearest.data(), dtype)) continue;
        FAIL() << to_string(op) << " of " << a << " and " << b << " as " << to_string(dtype)
               << " is " << got;
      }
    }
  }
}

TEST_F(CollectiveArithmetic, HalvesAreRoundedOnceAndAnAverageDoesNotOverflow) {
  const std::vector<World> ranks = form(options(3));
  std::vector<Tensor> tensors;
  std::vector<Work<void>> works;
  for (const World& world : ranks) {
    const Tensor tensor = tensors.emplace_back(Tensor::empty({1}, float16));
    round_into(tensor.bytes().data(), float16, 60000);
    works.push_back(world.all_reduce(tensor, ReduceOp::average));
  }
  finish(works);
  EXPECT_EQ(value_of(tensors[2].bytes().data(), float16), 60000);
}

}  // namespace
}  // namespace manyworld::test
