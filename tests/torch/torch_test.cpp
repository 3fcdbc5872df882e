// manyworld/torch.hpp on every route, beside libtorch's own Gloo.
#include "manyworld/torch.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <dlfcn.h>

#include <cstdlib>

#include "support/fixture.hpp"
#include "support/gpus.hpp"

namespace manyworld::test {
namespace {

at::Tensor counting(std::int64_t rows, std::int64_t columns) {
  return at::arange(rows * columns, at::kFloat).view({rows, columns});
}

at::Tensor only_tensor(Work<Message>&& receive) { return to_torch(finish(receive).tensors.at(0)); }

/// Sends views whose memory is not their values, and receives into one.
void send_views(const World& one, const World& other, c10::Device device) {
  const at::Tensor grid = counting(300, 200).to(device);
  const at::Tensor complex = grid.to(at::kComplexFloat).mul(c10::complex<double>(1, 2));
  const std::vector<at::Tensor> views{grid.t(),
                                      grid.slice(1, 3, 90, 7),
                                      grid[5].expand({4, 200}),
                                      grid[2][3],
                                      grid.slice(0, 0, 0),
                                      complex.conj(),
                                      grid._neg_view(),
                                      grid.clone().set_requires_grad(true).mul(2)};
  Work<void> sent = send(one, views, 1);
  const std::vector<at::Tensor> got = to_torch(finish(recv(other, 0)).tensors);
  finish(sent);
  ASSERT_EQ(got.size(), views.size());
  for (std::size_t i = 0; i < views.size(); ++i) {
    EXPECT_TRUE(got[i].cpu().equal(views[i].cpu())) << "view " << i;
    EXPECT_FALSE(got[i].requires_grad());
  }

  const at::Tensor canvas = at::zeros({300, 400}, grid.options());
  sent = send(other.peer(0), grid);
  finish(recv_into(one.peer(1), canvas.slice(1, 0, 400, 2)));
  finish(sent);
  EXPECT_TRUE(canvas.slice(1, 0, 400, 2).equal(grid));
  EXPECT_FALSE(canvas.slice(1, 1, 400, 2).any().item<bool>());
}

class TorchRoutes : public RouteTest {};
INSTANTIATE_TEST_SUITE_P(, TorchRoutes, ::testing::ValuesIn(every_route()),
                         ::testing::PrintToStringParamName());

TEST_P(TorchRoutes, ViewsTravelByValue) {
  const auto [one, other] = form_pair(options());
  send_views(one, other, at::kCPU);
}

TEST_P(TorchRoutes, EveryDtypeKeepsItsBits) {
  const auto [one, other] = form_pair(options());
  const at::Tensor bits = at::arange(64, at::kByte).remainder(2);
  for (const auto& [type, dtype] : detail::torch_dtypes) {
    const at::Tensor tensor = bits.view(type);
    EXPECT_EQ(from_torch(tensor).nbytes(), 64) << type;
    Work<void> sent = send(one, tensor, 1);
    const at::Tensor got = only_tensor(other.recv(0));
    finish(sent);
    EXPECT_EQ(got.scalar_type(), type);
    EXPECT_TRUE(got.view(at::kByte).equal(bits)) << type;
  }
}

TEST_P(TorchRoutes, ReceivedTensorsAreTorchsOwnAndOutliveTheWorld) {
  const auto [one, other] = form_pair(options());
  // The tensor is a temporary, and its memory has to last until the receive.
  Work<void> sent = send(one, counting(1024, 1024), 1, {.tag = 7});
  const at::Tensor own = only_tensor(recv(other.peer(0), {.tag = 7}));
  finish(sent);
  sent = send(one, own, 1);
  const at::Tensor pooled = only_tensor(other.recv(0));
  finish(sent);
  finish(other.leave());

  EXPECT_TRUE(own.storage().resizable());
  EXPECT_TRUE(own.equal(counting(1024, 1024)));
  EXPECT_TRUE(pooled.equal(own));
}

TEST_P(TorchRoutes, ALostPeerIsAnErrorAndItsReplacementIsHeard) {
  const WorldOptions settings = options();
  const auto [one, other] = form_pair(settings);
  talk(one, other);
  const at::Tensor buffer = at::zeros({512, 512});
  Work<Message> pending = recv_into(one, buffer, 1);
  const Peer old = one.peer(1);
  ASSERT_TRUE(one.evict(1));
  EXPECT_TRUE(is(failure(pending), Errc::peer_lost));

  const World replacement = join(settings, 1);
  await_peer(one, 1, old);
  Work<void> sent = send(replacement, counting(512, 512), 0);
  finish(recv_into(one, buffer, 1));
  finish(sent);
  EXPECT_TRUE(buffer.equal(counting(512, 512)));
}

class Torch : public WorldTest {};

TEST_F(Torch, CollectivesRunOnEveryRoute) {
  for (const RouteCase& route : every_route()) {
    const auto [one, other] = form_pair(options_on(route));
    const at::Tensor left = counting(600, 500);
    const at::Tensor right = counting(500, 600).t();
    const at::Tensor sum = left.add(right);
    Work<void> first = one.all_reduce(torch_buffer(left));
    finish(other.all_reduce(torch_buffer(right)));
    finish(first);
    EXPECT_TRUE(left.equal(sum) && right.equal(sum)) << route.name;
  }
}

TEST_F(Torch, ConversionsShareMemory) {
  const at::Tensor view = counting(4, 6).t().slice(0, 1, 3);
  const Tensor ours = from_torch(view);
  EXPECT_EQ(ours.data(), view.data_ptr());
  EXPECT_EQ(to_string(ours), "tensor([[1., 7., 13., 19.], [2., 8., 14., 20.]])");
  EXPECT_TRUE(to_torch(ours).is_same(view));
  EXPECT_EQ(torch_buffer(view).data(), view.data_ptr());

  const Tensor made = Tensor::of<std::int16_t>({1, 2, 3, 4});
  const at::Tensor theirs = to_torch(made.view({2}, {2}, 1));
  theirs.add_(10);
  EXPECT_EQ(to_string(made), to_string(Tensor::of<std::int16_t>({1, 12, 3, 14})));

  const at::Tensor moved = counting(2, 2);
  const Tensor before = from_torch(moved);
  moved.set_(at::zeros({2, 2}));
  EXPECT_TRUE(to_torch(before).equal(counting(2, 2)));
}

TEST_F(Torch, BadTensorsAreRefusedWithTheReason) {
  const auto refused = [](const std::function<void()>& call) {
    const Error error = thrown_by(call);
    EXPECT_TRUE(is(error, Errc::invalid_argument));
    return error.cause;
  };
  const at::Tensor grid = counting(2, 2);
  EXPECT_TRUE(contains(refused([] { from_torch(at::Tensor()); }), "undefined"));
  EXPECT_TRUE(contains(refused([&] { from_torch(grid.to_sparse()); }), "Sparse"));
  EXPECT_TRUE(contains(refused([&] { from_torch(grid.to(at::kMeta)); }), "meta"));
  EXPECT_TRUE(contains(refused([&] { from_torch(grid.view(at::kBits16)); }), "Bits16"));
  EXPECT_TRUE(contains(refused([&] { torch_buffer(grid._neg_view()); }), "cannot be written"));
  EXPECT_TRUE(contains(refused([] { to_torch(Tensor()); }), "undefined"));
  const Tensor some = blocks(Tensor::zeros({4}), std::vector<std::int64_t>{2, 0});
  EXPECT_TRUE(contains(refused([&] { to_torch(some); }), "scattered blocks"));
  EXPECT_TRUE(contains(refused([] { to_torch(Tensor::zeros({4}).view({4}, {-1}, 3)); }), "stride"));
  const Tensor vectors = Tensor::zeros({2}, {DTypeCode::signed_int, 8, 4});
  EXPECT_TRUE(contains(refused([&] { to_torch(vectors); }), "int8x4"));

  const auto [one, other] = form_pair(options());
  finish(one.send(vectors, 1));
  EXPECT_TRUE(contains(failure(recv(other, 0)).cause, "int8x4"));
  EXPECT_EQ(finish(other.recv(0)).tensors.at(0).spec(), vectors.spec());
}

#if defined(MANYWORLD_TEST_GLOO)
/// Without this, the tests on the route gloo would prove nothing about the two copies.
TEST_F(Torch, LibtorchExportsAGlooOfItsOwn) {
  Dl_info info{};
  ASSERT_NE(::dladdr(::dlsym(RTLD_DEFAULT, "_ZN4gloo7Context7getPairEi"), &info), 0);
  EXPECT_TRUE(contains(info.dli_fname, "libtorch_cpu"));
}
#endif

TEST_F(Torch, AGlooThatCannotBeKeptApartIsATypedError) {
  ASSERT_NE(::dlopen(MANYWORLD_CLASHING_COPY, RTLD_NOW | RTLD_GLOBAL), nullptr);
  WorldOptions settings = options();
  settings.backend = Backend::gloo;
  ::setenv("MANYWORLD_MODULE_PATH", MANYWORLD_CLASHING_MODULES, 1);
  const Error error = thrown_by([&] { join(settings, 0); });
  ::unsetenv("MANYWORLD_MODULE_PATH");
  EXPECT_TRUE(is(error, Errc::unavailable));
  EXPECT_TRUE(contains(error.cause, "share the variable _ZN4gloo8variableE"));
}

class TorchCuda : public WorldTest, public ::testing::WithParamInterface<Backend> {
 protected:
  void SetUp() override {
    if (on_double()) GTEST_SKIP() << "torch cannot run on the double";
    if (!c10::impl::hasDeviceGuardImpl(at::kCUDA)) GTEST_SKIP() << "this libtorch has no CUDA";
  }

  std::pair<World, World> form_on_gpu() {
    WorldOptions settings = options();
    settings.backend = GetParam();
    settings.device = cuda();
    return form_pair(settings);
  }
};
INSTANTIATE_TEST_SUITE_P(, TorchCuda, ::testing::Values(Backend::automatic, Backend::tcp));

TEST_P(TorchCuda, ViewsTravelByValue) {
  const auto [one, other] = form_on_gpu();
  send_views(one, other, {at::kCUDA, 0});
}

TEST_P(TorchCuda, ASendFollowsTheCurrentStream) {
  const auto [one, other] = form_on_gpu();
  const c10::Device device(at::kCUDA, 0);
  const c10::StreamGuard side(c10::impl::getDeviceGuardImpl(at::kCUDA)->getNewStream(device));
  const at::Tensor tensor = at::zeros({4096, 4096}, device);
  for (int step = 0; step < 1000; ++step) tensor.add_(1);
  Work<void> sent = send(one, tensor, 1);
  const at::Tensor got = only_tensor(recv(other, 0));
  finish(sent);
  EXPECT_EQ(got.device(), device);
  EXPECT_TRUE(got.storage().resizable());
  EXPECT_TRUE(got.eq(1000).all().item<bool>());
}

TEST_P(TorchCuda, ATensorThatIsDroppedWhileASideStreamReadsItIsNotOverwritten) {
  const auto [one, other] = form_on_gpu();
  const c10::Device device(at::kCUDA, 0);
  const at::Tensor ones = at::ones({4096, 4096}, device);
  const at::Tensor zeros = at::zeros_like(ones);
  const at::Tensor sum = at::zeros_like(ones);
  const c10::Stream side = c10::impl::getDeviceGuardImpl(at::kCUDA)->getNewStream(device);
  {
    Work<void> sent = send(one, ones, 1);
    const Message message = finish(recv(other, 0));
    finish(sent);
    const c10::StreamGuard guard(side);
    const at::Tensor got = to_torch(message.tensors.at(0));
    for (int step = 0; step < 1000; ++step) sum.add_(got);
  }
  for (int round = 0; round < 4; ++round) {
    Work<void> sent = send(one, zeros, 1);
    finish(recv(other, 0));
    finish(sent);
  }
  side.synchronize();
  EXPECT_TRUE(sum.eq(1000).all().item<bool>());
}

}  // namespace
}  // namespace manyworld::test
