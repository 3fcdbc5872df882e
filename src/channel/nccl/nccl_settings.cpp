// NCCL's settings, from the environment and from its files.
//
// NCCL copies its files to the environment, but only once it makes an id or a communicator. That is
// too late to refuse a setting, so the files are read here by its rules.
#include "channel/nccl/nccl_settings.hpp"

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "channel/gpu_channels.hpp"
#include "core/text.hpp"
#include "gpu/cuda/driver.hpp"

namespace manyworld::detail {
namespace {

/// The first that has a setting decides it.
std::vector<std::string> nccl_settings_files() {
  std::vector<std::string> files;
  if (const char* own = std::getenv("NCCL_CONF_FILE"); own != nullptr && *own != '\0') {
    files.emplace_back(own);
  } else {
    // Newer versions take the home from HOME, and older ones from the user's account.
    if (const char* home = std::getenv("HOME")) files.push_back(cat(home, "/.nccl.conf"));
    std::array<char, 4096> room{};
    passwd account{};
    passwd* found = nullptr;
    getpwuid_r(getuid(), &account, room.data(), room.size(), &found);
    if (found != nullptr) files.push_back(cat(found->pw_dir, "/.nccl.conf"));
  }
  files.emplace_back("/etc/nccl.conf");
  return files;
}

std::string first_line_of(const char* path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

bool is_any_text(const std::string& value) { return !value.empty(); }
bool is_not_zero(const std::string& value) { return std::strtoll(value.c_str(), nullptr, 0) != 0; }

struct HarmfulSetting {
  const char* name;
  bool (*is_on)(const std::string& value);
  const char* harm;
};

constexpr std::array harmful_settings{
    HarmfulSetting{"NCCL_COMM_ID", is_any_text, "gives every communicator the same address"},
    HarmfulSetting{"NCCL_COMM_BLOCKING", is_not_zero, "lets a dead peer block NCCL for ever"},
    HarmfulSetting{"NCCL_LAUNCH_ORDER_IMPLICIT", is_not_zero,
                   "makes each world's transfers wait for those of all the others"},
};

}  // namespace

std::optional<NcclSetting> nccl_setting(const std::string& name) {
  if (const char* value = std::getenv(name.c_str())) return NcclSetting{value, "the environment"};
  const std::string prefix = name + "=";
  for (const std::string& path : nccl_settings_files()) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.ends_with('\r')) line.pop_back();
      if (line.starts_with(prefix)) return NcclSetting{line.substr(prefix.size()), path};
    }
  }
  return {};
}

void check_nccl_settings() {
  for (const auto& [name, is_on, harm] : harmful_settings) {
    const std::optional<NcclSetting> setting = nccl_setting(name);
    if (!setting || !is_on(setting->value)) continue;
    throw_error(Errc::unavailable, name, " is set in ", printable(setting->source), ", which ",
                harm, "; unset it");
  }
}

NcclPlace nccl_place_of(const Gpu& gpu) {
  const Driver& driver = Driver::get();
  CUdevice device = 0;
  std::array<char, 32> bus_id{};
  driver.check(driver.device_get(&device, gpu.device().index), "find the GPU");
  driver.check(driver.device_bus_id(bus_id.data(), static_cast<int>(bus_id.size()), device),
               "read the GPU's bus id");
  // NCCL takes two processes to be on one machine if they share these two.
  const std::size_t machine =
      std::hash<std::string>{}(first_line_of("/proc/sys/kernel/hostname") +
                               first_line_of("/proc/sys/kernel/random/boot_id"));
  return {.host = nccl_setting("NCCL_HOSTID").value_or(NcclSetting{}).value,
          .card = cat(machine, "/", bus_id.data())};
}

}  // namespace manyworld::detail
