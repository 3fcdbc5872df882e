// Runs one of each collective on small whole numbers, whose sums are exact in any order.
#include "support/every_collective.hpp"

#include <algorithm>

namespace manyworld::test {
namespace {

class Checker {
 public:
  Checker(World world, Device device, std::int64_t count)
      : world_(std::move(world)), device_(device), count_(count) {}

  void check_rooted() const {
    const bool is_root = rank_ == root_;
    const Tensor shared = piece(rank_, 0);
    finish(world_.broadcast(shared, root_));
    require("broadcast", shared, piece(root_, 0));

    const Tensor reduced = piece(rank_, 0);
    finish(world_.reduce(reduced, root_));
    require("reduce", reduced, is_root ? sum(0) : piece(rank_, 0));

    const Tensors gathered = list([&](int) { return blank(); });
    finish(world_.gather(piece(rank_, 1), gathered, root_));
    require("gather", gathered, list([&](int from) { return is_root ? piece(from, 1) : blank(); }));

    const Tensor scattered = blank();
    finish(world_.scatter(list([&](int to) { return piece(rank_, to); }), scattered, root_));
    require("scatter", scattered, piece(root_, rank_));
  }

  void check_rootless() const {
    finish(world_.barrier());

    const Tensor reduced = piece(rank_, 2);
    finish(world_.all_reduce(reduced));
    require("all_reduce", reduced, sum(2));

    const Tensors gathered = list([&](int) { return blank(); });
    finish(world_.all_gather(piece(rank_, 3), gathered));
    require("all_gather", gathered, list([&](int from) { return piece(from, 3); }));

    const auto mine = [&](int to) { return piece(rank_, to); };
    const Tensors inputs = list(mine);
    const Tensor share = blank();
    finish(world_.reduce_scatter(inputs, share));
    require("reduce_scatter", share, sum(rank_));
    require("reduce_scatter's inputs", inputs, list(mine));
  }

  /// Sizes differ from pair to pair, and some pairs move nothing in one direction.
  void check_all_to_all() const {
    const auto cut = [&](const Tensor& tensor, int from, int to) {
      return tensor.view({count_ * ((from + 2 * to + 1) % 3) / 2});
    };
    const Tensors outputs = list([&](int from) { return cut(blank(), from, rank_); });
    finish(
        world_.all_to_all(list([&](int to) { return cut(piece(rank_, to), rank_, to); }), outputs));
    require("all_to_all", outputs,
            list([&](int from) { return cut(piece(from, rank_), from, rank_); }));
  }

 private:
  using Tensors = std::vector<Tensor>;

  [[nodiscard]] Tensor ramp(int start, int step) const {
    const Tensor tensor = Tensor::empty({count_});
    int i = 0;
    for (float& value : tensor.values<float>())
      value = static_cast<float>(start + step * (i++ % 1009));
    return tensor.to(device_);
  }
  [[nodiscard]] Tensor blank() const { return ramp(-1, 0); }
  [[nodiscard]] Tensor piece(int rank, int index) const { return ramp(100 * rank + index, 1); }
  /// Of every rank's `piece(rank, index)`.
  [[nodiscard]] Tensor sum(int index) const {
    return ramp(size_ * (50 * (size_ - 1) + index), size_);
  }

  [[nodiscard]] Tensors list(const std::function<Tensor(int rank)>& make) const {
    Tensors tensors;
    tensors.reserve(static_cast<std::size_t>(size_));
    for (int rank = 0; rank < size_; ++rank) tensors.push_back(make(rank));
    return tensors;
  }

  void require(const std::string& what, const TensorList& found, const TensorList& expected) const {
    const auto same = [](const Tensor& left, const Tensor& right) {
      return std::ranges::equal(left.to({}).values<float>(), right.to({}).values<float>());
    };
    if (std::ranges::equal(found.span(), expected.span(), same)) return;
    give_up(what + " of " + std::to_string(count_) + " is wrong on rank " + std::to_string(rank_));
  }

  World world_;
  Device device_;
  std::int64_t count_;
  int rank_ = world_.rank();
  int size_ = world_.size();
  int root_ = size_ - 1;
};

}  // namespace

void check_every_collective(const World& world, Device device) {
  for (const std::int64_t count : {0, 3, 70'001}) check_every_collective(world, device, count);
}

void check_every_collective(const World& world, Device device, std::int64_t count) {
  const Checker checker(world, device, count);
  checker.check_rooted();
  checker.check_rootless();
  checker.check_all_to_all();
}

}  // namespace manyworld::test
