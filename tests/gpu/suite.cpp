// Implements the fixtures of the GPU tests.
#include "gpu/suite.hpp"

#include <utility>

#include "support/built_file.hpp"

namespace manyworld::test {

INSTANTIATE_TEST_SUITE_P(, GpuRoutes, ::testing::ValuesIn(gpu_routes()),
                         ::testing::PrintToStringParamName());

WorldOptions GpuTest::gpu_options(Backend backend, std::string name) {
  WorldOptions result = options(2, std::move(name));
  result.backend = backend;
  result.device = gpu;
  return result;
}

World GpuTest::join_here(WorldOptions options, int rank) {
  if (here_ == nullptr) here_ = &start();
  options.rank = rank;
  return here_->manager().join(options);
}

DrivenProcess GpuTest::start_process(Environment environment) const {
  if (gpus_ == 1) environment.emplace("NCCL_HOSTID", "remote");
  return DrivenProcess(std::move(environment));
}

void GpuTest::admit(DrivenProcess& process, WorldOptions options, const World& world,
                    Where where) const {
  if (options.backend == Backend::nccl) options.device = cuda(1 % gpus_);
  process.join(options, other_rank(world), where);
  process.wait_ready(where);
  await_peer(world, other_rank(world), {}, where);
}

DrivenProcess GpuTest::start_peer(const WorldOptions& options, const World& world,
                                  Where where) const {
  DrivenProcess process = start_process();
  admit(process, options, world, where);
  return process;
}

WorldOptions GpuRoutes::route_options(std::string name) {
  return gpu_options(GetParam().backend, std::move(name));
}

std::string folder_without(const std::string& library) {
  return built_file(MANYWORLD_BROKEN_LIBRARIES) + "/" + library;
}

std::int64_t pinned_bytes_of_open_gpu() {
  if (!on_double()) return 0;
  for (int index = 0; index < std::min(load_gpus(), 2); ++index)
    Tensor::empty({0}, uint8, cuda(index));
  return read_double("pinned_bytes");
}

int other_rank(const World& world) { return 1 - world.rank(); }

Tensor numbered_on_gpu(int number, std::size_t bytes) { return numbered(number, bytes).to(gpu); }

int number_on_gpu(const Tensor& tensor, Where where) {
  if (tensor.device() != gpu) give_up("the tensor is on " + to_string(tensor.device()), where);
  return number_in(tensor.to(cpu), where);
}

int number_on_gpu(Work<Message>& receive, Where where) {
  return number_on_gpu(finish(receive, where).tensors.at(0), where);
}

int number_on_gpu(Work<Message>&& receive, Where where) { return number_on_gpu(receive, where); }

void talk(const World& world, DrivenProcess& process, Where where) {
  process.run("use", world.name());
  process.post(world.rank(), 2, large, 0, where);
  Work<void> send = world.send(numbered_on_gpu(1), other_rank(world));
  if (number_on_gpu(world.recv(other_rank(world)), where) != 2 ||
      process.receive(world.rank(), where) != 1) {
    give_up("the wrong message arrived", where);
  }
  finish(send, where);
  process.run("finish");
}

::testing::AssertionResult carried_by(const World& world, Route route) {
  const PeerStatus status = status_of(world, other_rank(world));
  const auto& bytes = status.counters.bytes;
  ::testing::AssertionResult result(bytes.size() == 1 && bytes.contains(route) &&
                                    bytes.at(route).sent > 0 && bytes.at(route).received > 0);
  for (const auto& [used, count] : bytes) {
    result << used << " sent " << count.sent << " and received " << count.received << "; ";
  }
  return result << status.gpu_route_reason;
}

}  // namespace manyworld::test
