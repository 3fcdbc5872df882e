// The program behind Remote: a member that runs one command per line of input and answers each.
#include <algorithm>
#include <iomanip>
#include <iostream>
#include <map>
#include <sstream>
#include <utility>

#include "gpu/every_collective.hpp"
#include "support/gpus.hpp"
#include "support/payloads.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

template <class T>
T read(std::istream& arguments) {
  T value{};
  if (!(arguments >> value)) give_up("an argument is missing");
  return value;
}

class Performer {
 public:
  /// Returns the answer, or throws Exception with the error of an operation.
  std::int64_t run(const std::string& command, std::istream& arguments) {
    if (command == "receive") return number_of(world_.recv(peer()).wait().value());
    if (command == "received") return number_of(receives_.at(world_.name()).wait().value());
    if (command == "echo") return echo();
    if (command == "summed") return summed();
    if (command == "gpu_count") return gpu_count().value();
    if (command == "gauge") return read_double(read<std::string>(arguments));
    if (command == "has_loaded") return mapping_count(read<std::string>(arguments)) > 0 ? 1 : 0;

    if (command == "join") {
      join(arguments);
    } else if (command == "use") {
      world_ = manager_.find(read<std::string>(arguments));
    } else if (command == "ready") {
      world_.wait_ready().wait().value();
    } else if (command == "post") {
      const int number = read<int>(arguments);
      const Tensor tensor = numbered(number, read<std::size_t>(arguments));
      sends_.push_back(world_.send(kept(tensor.to(device_)), peer()));
    } else if (command == "post_receive") {
      const Tensor buffer = Tensor::empty({read<std::int64_t>(arguments)}, uint8, device_);
      receives_[world_.name()] = world_.recv_into(kept(buffer), peer());
    } else if (command == "finish") {
      for (Work<void>& work : std::exchange(sends_, {})) work.wait().value();
    } else if (command == "every_collective") {
      check_every_collective(world_, device_);
    } else if (command == "post_sum") {
      const auto value = read<float>(arguments);
      summand_ = kept(Tensor::full({read<std::int64_t>(arguments)}, value).to(device_));
      sum_ = world_.all_reduce(summand_);
    } else if (command == "cancel_sum") {
      sum_.cancel();
    } else if (command == "regroup") {
      sends_.push_back(world_.regroup());
    } else if (command == "evict") {
      world_.evict(peer()).value();
    } else if (command == "closed") {
      until([this] { return world_.status().closed.has_value(); });
      throw Exception(world_.status().closed.value_or(Error{}));
    } else if (command == "warm_up") {
      warm_up(cuda(read<int>(arguments))).value();
    } else if (command == "set") {
      const auto setting = read<std::string>(arguments);
      set_double(setting, read<std::int64_t>(arguments));
    } else {
      give_up("unknown command: " + command);
    }
    return 0;
  }

 private:
  void join(std::istream& arguments) {
    WorldOptions options;
    arguments >> options.name >> options.rank >> options.size >> options.address;
    options.backend = parse_backend(read<std::string>(arguments));
    options.timeout = Duration(read<Duration::rep>(arguments));
    arguments >> options.shared_memory >> options.connect_early;
    if (const int index = read<int>(arguments); index >= 0) options.device = cuda(index);
    world_ = manager_.join(options);
    device_ = options.device.value_or(Device{});
  }

  /// Sends a message back as it came, and returns how many of its tensors were on the GPU.
  std::int64_t echo() {
    const Message message = world_.recv(peer()).wait().value();
    sends_.push_back(world_.send(message.tensors, peer()));
    std::int64_t on_gpu = 0;
    for (const Tensor& tensor : message.tensors) on_gpu += tensor.device() != Device{} ? 1 : 0;
    return on_gpu;
  }

  /// The value of every element of the posted sum.
  std::int64_t summed() {
    sum_.wait().value();
    const Tensor result = summand_.to({});
    const auto [least, most] = std::ranges::minmax(result.values<float>());
    if (least != most) give_up("the sum's elements differ");
    return static_cast<std::int64_t>(least);
  }

  static int number_of(const Message& message) { return number_in(message.tensors.at(0).to({})); }
  [[nodiscard]] int peer() const { return 1 - world_.rank(); }
  /// Freeing it would wait for the device, where a test may have stalled a transfer.
  const Tensor& kept(const Tensor& tensor) { return kept_.emplace_back(tensor); }

  std::vector<Tensor> kept_;
  WorldManager manager_{{.log_level = LogLevel::error}};
  World world_;
  Device device_;
  std::vector<Work<void>> sends_;
  std::map<std::string, Work<Message>> receives_;
  Tensor summand_;
  Work<void> sum_;
};

}  // namespace
}  // namespace manyworld::test

int main() {
  manyworld::test::Performer performer;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string command;
    words >> command;
    try {
      const std::int64_t answer = performer.run(command, words);
      std::cout << "ok " << answer << std::endl;
    } catch (const manyworld::Exception& exception) {
      std::cout << "error " << static_cast<int>(exception.code()) << ' '
                << std::quoted(exception.error().cause) << std::endl;
    }
  }
}
