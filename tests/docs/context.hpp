// The names that the manual's C++ samples use without declaring them.
#pragma once

#include <manyworld/manyworld.hpp>

// Only declared, so that a sample has to include the header that it shows.
struct CUstream_st;
namespace at {
class Tensor;
}
namespace spdlog {
class logger;
}

namespace context {

namespace mw = manyworld;
using namespace std::chrono_literals;

extern mw::WorldManager manager;
extern mw::World world;
extern mw::Tensor tensor, buffer, ids, mask, state;
extern at::Tensor activations, cache, grad;
extern std::int64_t batch, width, layer;
extern void* pointer;
extern CUstream_st* stream;
extern std::shared_ptr<spdlog::logger> logger;

mw::Tensor layers(const mw::Tensor& input);
mw::Tensor next_step(const mw::Tensor& previous);

struct HttpResponse {
  void set_content(const std::string& body, const std::string& type);
};
extern HttpResponse response;

}  // namespace context
