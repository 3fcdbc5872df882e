// A rank for tests to kill and freeze. For each line "COUNT VALUE ROUNDS" on its input it sums
// COUNT floats of that value ROUNDS times, and prints the last sum or the error's code. Usage:
// manyworld_collective_rank ADDRESS RANK SIZE BACKEND INLINE_LIMIT TIMEOUT_MS
#include <iostream>

#include "manyworld/manyworld.hpp"

namespace mw = manyworld;

int main(int argc, char** argv) {
  if (argc != 7) return 2;
  mw::WorldManager manager({.log_level = mw::LogLevel::off});
  const mw::World world = manager.join({.name = "test",
                                        .rank = std::stoi(argv[2]),
                                        .size = std::stoi(argv[3]),
                                        .address = argv[1],
                                        .backend = mw::parse_backend(argv[4]),
                                        .timeout = std::chrono::milliseconds(std::stoll(argv[6])),
                                        .inline_limit = std::stoull(argv[5])});
  std::int64_t count = 0;
  float value = 0;
  for (int rounds = 0; std::cin >> count >> value >> rounds;) {
    mw::Tensor sum;
    mw::Result<void> result;
    while (result && rounds-- > 0) {
      sum = mw::Tensor::full({count}, value);
      result = world.all_reduce(sum).wait();
    }
    if (result) std::cout << sum.values<float>().back() << std::endl;
    if (!result) std::cout << to_string(result.error().code) << std::endl;
  }
}
