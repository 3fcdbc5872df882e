// A pipeline of three libtorch modules, whose replicas are replaced and killed while it serves.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <atomic>
#include <csignal>
#include <deque>
#include <iostream>
#include <manyworld/serving.hpp>
#include <manyworld/torch.hpp>

#include "../basics/own_copy.hpp"

namespace mw = manyworld;
using namespace std::chrono_literals;

namespace {

constexpr int stages = 3;
constexpr int width = 256;
constexpr int batch = 16;

constexpr const char* usage = R"(Usage:
  torch_pipeline                        start a leader and its replicas here, and replace them
  torch_pipeline lead HOST:PORT         send 1000 requests to the replicas that join
  torch_pipeline serve HOST:PORT STAGE  be a replica of stage 0, 1 or 2; SIGTERM drains it
)";

/// The seed stands in for a checkpoint: every process gets the same weights.
torch::nn::Sequential make_stage(int stage) {
  at::manual_seed(static_cast<std::uint64_t>(stage));
  return torch::nn::Sequential(torch::nn::Linear(width, width), torch::nn::GELU(),
                               torch::nn::Linear(width, width));
}

std::atomic<bool> terminated{false};

void serve(const std::string& address, int stage) {
  std::signal(SIGTERM, [](int) { terminated = true; });
  torch::nn::Sequential module = make_stage(stage);
  const mw::Handler handler = [&](const mw::Message& input) {
    const at::Tensor output = module->forward(mw::to_torch(input.tensors.at(0)));
    return mw::Message{.tensors = {mw::from_torch(output)}};
  };
  mw::Replica replica({.address = address, .stage = stage});
  while (replica.run_for(handler, 20ms).value()) {
    if (terminated.exchange(false)) replica.drain();
  }
}

/// Keeps the pipeline full, and holds each result against the unsplit model's.
class Client {
 public:
  explicit Client(mw::Pool& pool) : pool_(pool) {
    for (int stage = 0; stage < stages; ++stage) model_->extend(*make_stage(stage));
  }

  void submit(int count) {
    for (int i = 0; i < count; ++i) {
      if (pending_.size() == 16) check_oldest();
      const at::Tensor input = at::randn({batch, width});
      pending_.emplace_back(input, pool_.submit({.tensors = {mw::from_torch(input)}}));
    }
  }

  void finish() {
    while (!pending_.empty()) check_oldest();
    std::cout << "all " << checked_ << " results equal those of the unsplit model\n";
  }

 private:
  void check_oldest() {
    auto& [input, work] = pending_.front();
    const at::Tensor output = mw::to_torch(work.wait()->tensors.at(0));
    if (!output.allclose(model_->forward(input), 1e-4, 1e-6)) {
      throw std::runtime_error("a result differs from that of the unsplit model");
    }
    pending_.pop_front();
    ++checked_;
  }

  mw::Pool& pool_;
  torch::nn::Sequential model_;
  std::deque<std::pair<at::Tensor, mw::Work<mw::Message>>> pending_;
  int checked_ = 0;
};

void lead(const std::string& address) {
  mw::Pool pool({.address = address, .stages = stages});
  std::cout << "waiting for replicas at " << pool.address() << std::endl;
  Client client(pool);
  client.submit(1000);
  client.finish();
}

void demonstrate() {
  mw::Pool pool({.address = "127.0.0.1:0", .stages = stages});
  std::deque<basics::OwnCopy> replicas;
  const auto start = [&](int stage) {
    replicas.emplace_back(std::vector<std::string>{"serve", pool.address(), std::to_string(stage)});
  };
  for (int stage = 0; stage < stages; ++stage) start(stage);
  pool.wait_ready({.timeout = 120s}).wait().value();

  Client client(pool);
  for (int stage = 0; stage < stages; ++stage) {
    client.submit(100);
    start(stage);
    ::kill(replicas[stage].pid(), SIGTERM);
    client.submit(100);
    if (replicas[stage].wait() != 0) throw std::runtime_error("a replica did not drain");
    std::cout << "replaced stage " << stage << " by draining it" << std::endl;
  }
  std::cout << pool.status().retries << " requests ran twice" << std::endl;

  replicas.back().kill();
  start(stages - 1);
  client.submit(100);
  std::cout << "replaced stage " << stages - 1 << " after killing it" << std::endl;
  client.finish();
  pool.close().value();  // Before the replicas end, which it would report as losses.
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const torch::NoGradGuard no_gradients;
  at::set_num_threads(1);
  try {
    if (words.empty()) {
      demonstrate();
    } else if (words.size() == 2 && words[0] == "lead") {
      lead(words[1]);
    } else if (words.size() == 3 && words[0] == "serve" && words[2].size() == 1 &&
               words[2][0] >= '0' && words[2][0] < '0' + stages) {
      serve(words[1], words[2][0] - '0');
    } else {
      const bool asked = words[0] == "--help" || words[0] == "-h";
      (asked ? std::cout : std::cerr) << usage;
      return asked ? 0 : 2;
    }
  } catch (const std::exception& error) {
    std::cerr << "torch_pipeline: " << error.what() << '\n';
    return 1;
  }
}
