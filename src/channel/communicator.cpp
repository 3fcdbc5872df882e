// Communicator: a world's channels, and the choice of route for each payload.
#include "channel/communicator.hpp"

#include <sys/stat.h>

#include <array>

#include "channel/gpu_channels.hpp"
#include "channel/module.hpp"
#include "core/environment.hpp"
#include "core/text.hpp"
#include "core/workers.hpp"
#include "manyworld/gpu.hpp"

namespace manyworld {
namespace detail {
namespace {

/// The backends that have a channel for host memory. A route's name is its module's.
constexpr std::array host_channels{
    std::pair{Backend::gloo, Route::gloo},
};

/// No other network namespace of this machine has the same. Empty if it cannot be told.
std::string network_namespace() {
  struct stat file {};
  return stat("/proc/thread-self/ns/net", &file) == 0 ? cat("net:", file.st_ino) : "";
}

}  // namespace

Communicator::Communicator(const WorldOptions& options, ConstBytes secret)
    : backend_(options.backend), inline_limit_(options.inline_limit) {
  for (const auto& [owner, route] : host_channels) {
    if (owner != backend_) continue;
    host_channel_ = route;
    module_ = &load_channel_module(to_string(route));
    factory_ = module_->make_factory();
    encoded_profile_ = network_namespace();
  }
  if (options.device && options.device->type != DeviceType::cpu) device_ = *options.device;
  if (!options.device && backend_ == Backend::nccl) device_ = current_gpu();
  if (device_.type != DeviceType::cpu) {
    open_device(options, secret);
  } else if (backend_ == Backend::nccl) {
    throw_error(Errc::invalid_argument, "the backend nccl needs a GPU as the world's device");
  }
}

void Communicator::open_device(const WorldOptions& options, ConstBytes secret) {
  gpu_ = &open_gpu(device_);
  if (backend_ != Backend::automatic && backend_ != Backend::nccl) return;
  GpuProfile profile{.uuid = gpu_->uuid(),
                     .ipc_reach = gpu_->ipc_reach(),
                     .nccl_message_max_ctas = options.nccl_message_max_ctas,
                     .nccl_collective_max_ctas = options.nccl_collective_max_ctas};
  const std::optional<bool> must_encrypt = switch_variable("MANYWORLD_NCCL_ENCRYPT");
  try {
    const int version = load_nccl();
    profile.nccl_place = nccl_place_of(*gpu_);
    profile.nccl_encryption = encrypt_nccl(*gpu_, secret, must_encrypt);
    if (must_encrypt == true && !profile.nccl_encryption.why_plain.empty()) {
      throw_error(Errc::unavailable, "MANYWORLD_NCCL_ENCRYPT is 1, but ",
                  profile.nccl_encryption.why_plain);
    }
    profile.nccl_version = version;
  } catch (const Exception& error) {
    if (backend_ == Backend::nccl) throw;
    profile.nccl_problem = error.what();
  }
  // As the peer will read it, so that both compare the same values.
  encoded_profile_ = profile.encode();
  profile_ = GpuProfile::decode(encoded_profile_);
}

std::string Communicator::objection_to(std::string_view peer_profile) const {
  return backend_ == Backend::nccl ? nccl_obstacle(profile_, GpuProfile::decode(peer_profile)) : "";
}

Routes Communicator::choose(Route link, std::string_view peer_profile) const {
  Routes routes{link, host_channel_.value_or(link)};
  if (host_channel_) {
    routes.host_reason = cat(to_string(*host_channel_), " carries payloads above ", inline_limit_,
                             " bytes, as the backend asks");
    routes.same_network = !peer_profile.empty() && peer_profile == encoded_profile_;
  }
  const GpuProfile peer = GpuProfile::decode(peer_profile);
  routes.gpu = choose_gpu_route(backend_, link, profile_, peer);
  // Under the other backends the profile stays empty, which is an obstacle.
  routes.nccl_possible = nccl_obstacle(profile_, peer).empty();
  return routes;
}

std::shared_ptr<Channel> Communicator::open(Route route, ChannelSetup setup) const {
  setup.run_on_worker = run_on_worker;
  if (route == Route::nccl) {
    return make_nccl_channel(std::move(setup), *gpu_, profile_.nccl_message_max_ctas);
  }
  if (route == Route::cuda_ipc) return make_cuda_ipc_channel(std::move(setup), *gpu_);
  return factory_->open(std::move(setup));
}

bool Communicator::nccl_serves(const GroupCall& call) const {
  return profile_.nccl_version != 0 && nccl_has(call);
}

std::shared_ptr<Group> Communicator::open_group(Route route, GroupSetup setup) const {
  setup.run_on_worker = run_on_worker;
  if (route == Route::nccl) {
    return make_nccl_group(std::move(setup), *gpu_, profile_.nccl_collective_max_ctas);
  }
  return factory_->open_group(std::move(setup));
}

Communicator Communicator::fresh() const {
  Communicator copy = *this;
  if (module_ != nullptr) copy.factory_ = module_->make_factory();
  return copy;
}

}  // namespace detail

Result<void> warm_up(Device device) {
  if (device.type == DeviceType::cpu) return {};
  try {
    const Tensor probe = Tensor::zeros({1}).to(device);
    try {
      detail::load_nccl();
    } catch (const Exception&) {
      return {};  // A world that needs NCCL says what is wrong with it.
    }
    detail::warm_up_nccl(detail::open_gpu(device));
    return {};
  } catch (const Exception& error) {
    return error.error();
  }
}

}  // namespace manyworld
