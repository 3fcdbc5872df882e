// Turns an init method and a launcher's variables into a world's options.
#include "manyworld/startup.hpp"

#include <array>
#include <charconv>

#include "core/environment.hpp"
#include "core/text.hpp"
#include "link/address.hpp"

namespace manyworld {
namespace detail {
namespace {

/// The names that one launcher gives its variables.
struct Launcher {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  /// An id that is the same on all machines, and stays when a rank is restarted.
  const char* job;
};

/// Innermost first: torchrun may run under mpirun, and either under Slurm.
std::array<Launcher, 4> launchers() {
  // Slurm's other variable can be the size of the whole job, and not of this step.
  const char* slurm_size =
      variable("SLURM_STEP_NUM_TASKS").empty() ? "SLURM_NTASKS" : "SLURM_STEP_NUM_TASKS";
  return {Launcher{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"},
          Launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                   "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
          Launcher{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", nullptr},
          Launcher{"SLURM_PROCID", slurm_size, "SLURM_LOCALID", nullptr, "SLURM_JOB_ID"}};
}

/// A value, and where it came from, for errors.
struct Number {
  int value;
  std::string source;
};

Number parse_number(std::string_view text, std::string source) {
  const std::string_view digits = text.substr(text.starts_with('+') ? 1 : 0);
  const char* const end = digits.data() + digits.size();
  int value = 0;
  const auto parsed = std::from_chars(digits.data(), end, value);
  if (parsed.ec == std::errc::result_out_of_range) {
    throw_error(Errc::invalid_argument, source, " is ", quoted(text), ", which is out of range");
  }
  if (parsed.ec != std::errc() || parsed.ptr != end || value < 0) {
    throw_error(Errc::invalid_argument, source, " is ", quoted(text),
                ", which is not a whole number from 0 up");
  }
  return {value, std::move(source)};
}

/// From the first launcher that has set that variable. Each is looked for by itself, since job
/// scripts often export WORLD_SIZE and leave the rank to Slurm.
std::optional<Number> from_launcher(const char* Launcher::*which) {
  for (const Launcher& launcher : launchers()) {
    const char* name = launcher.*which;
    const std::string text = name != nullptr ? variable(name) : "";
    if (!text.empty()) return parse_number(text, name);
  }
  return {};
}

Number required(const char* Launcher::*which, std::string_view what) {
  if (std::optional<Number> number = from_launcher(which)) return std::move(*number);
  const auto all = launchers();
  throw_error(Errc::invalid_argument, all[0].*which, " is not set, nor ", all[1].*which, ", ",
              all[2].*which, " or ", all[3].*which, "; set it, give the ", what,
              " explicitly, or start the program with torchrun, mpirun or `manyworld run`");
}

/// Whether the launcher that gave the rank has started all `size` ranks on this machine.
bool all_ranks_are_here(const Number& rank, int size) {
  for (const Launcher& launcher : launchers()) {
    if (rank.source != launcher.rank || launcher.local_size == nullptr) continue;
    return variable(launcher.local_size) == cat(size) && variable(launcher.size) == cat(size);
  }
  return false;
}

/// Whether the variable holds that number. One that is malformed does not.
bool holds(const char* name, int number) {
  try {
    return parse_number(variable(name), name).value == number;
  } catch (const Exception&) {
    return false;
  }
}

/// The id of the innermost launcher that has one, if the world consists of that launcher's ranks. A
/// world with other ranks may span several launches, such as one on each machine.
std::string job_of(int rank, int size) {
  if (std::string chosen = variable("MANYWORLD_JOB"); !chosen.empty()) return chosen;
  for (const Launcher& launcher : launchers()) {
    std::string job = launcher.job != nullptr ? variable(launcher.job) : "";
    if (job.empty() || variable(launcher.rank).empty()) continue;
    // Programs that join several of torchrun's launches overwrite WORLD_SIZE, but not this one.
    const bool resized = launcher.rank == std::string_view("RANK") &&
                         !variable("ROLE_WORLD_SIZE").empty() && !holds("ROLE_WORLD_SIZE", size);
    return holds(launcher.rank, rank) && holds(launcher.size, size) && !resized ? job : "";
  }
  return {};
}

struct InitMethod {
  std::string scheme = "env";
  /// Between `://` and `?`.
  std::string place;
  std::optional<Number> rank;
  std::optional<Number> size;
};

InitMethod parse_init_method(std::string_view text) {
  InitMethod method;
  if (text.empty()) return method;
  const auto refuse = [text](const auto&... fault) {
    throw_error(Errc::invalid_argument, "init_method ", quoted(text), " ", fault...,
                "; write env://, tcp://HOST:PORT or file://PATH");
  };
  const std::size_t colon = text.find("://");
  if (colon == std::string_view::npos) refuse("has no scheme");
  method.scheme = lowercase(text.substr(0, colon));
  const std::string_view rest = text.substr(colon + 3);
  const std::size_t query = rest.find('?');
  method.place = rest.substr(0, query);
  if (method.scheme == "env") {
    if (!method.place.empty() && method.place != "/") refuse("takes no address");
  } else if (method.scheme != "tcp" && method.scheme != "file" && method.scheme != "store") {
    refuse("has the unknown scheme ", quoted(method.scheme));
  } else if (method.place.empty()) {
    refuse(method.scheme == "file" ? "has no path" : "has no address");
  }
  if (query == std::string_view::npos) return method;

  for (const std::string_view pair : split(rest.substr(query + 1), '&')) {
    const std::string_view key = pair.substr(0, pair.find('='));
    const std::string_view value = pair.substr(std::min(key.size() + 1, pair.size()));
    if (key == "rank" || key == "world_size") {
      (key == "rank" ? method.rank : method.size) =
          parse_number(unquoted(value), cat("init_method's ", key));
    } else if (!key.empty() && key != "use_libuv") {  // That one only concerns torch's own store.
      refuse("has the unknown parameter ", quoted(key));
    }
  }
  return method;
}

std::string required_variable(const char* name, std::string_view meaning) {
  std::string value = variable(name);
  if (!value.empty()) return value;
  throw_error(Errc::invalid_argument, name, " is not set; set it to ", meaning,
              ", or give an init_method such as tcp://HOST:PORT");
}

Address address_from_env(std::string_view given, int size) {
  Address address =
      given.empty()
          ? parse_address(required_variable("MASTER_ADDR", "the host of rank 0"), "MASTER_ADDR")
          : parse_address(given, "address");
  if (address.port && (!given.empty() || variable("MASTER_PORT").empty())) return address;

  const int port =
      parse_number(required_variable("MASTER_PORT", "a free port of rank 0"), "MASTER_PORT").value;
  // With 0, rank 0 would wait on a port that no other rank knows.
  if (port > UINT16_MAX || (port == 0 && size > 1)) {
    throw_error(Errc::invalid_argument, "MASTER_PORT is ", port, ", but ports go from 1 to 65535");
  }
  if (address.port && address.port != port) {
    throw_error(Errc::invalid_argument, "MASTER_ADDR has the port ", *address.port,
                ", but MASTER_PORT is ", port);
  }
  address.port = static_cast<std::uint16_t>(port);
  return address;
}

void locate_host(const InitMethod& method, std::string_view given_address, WorldOptions& options) {
  if (method.scheme == "file" || method.scheme == "store") {
    options.lookup = cat(method.scheme, "://", method.place);
    return;
  }
  std::string_view place = method.place;
  if (place.ends_with('/')) place.remove_suffix(1);
  const Address address = method.scheme == "env" ? address_from_env(given_address, options.size)
                                                 : parse_address(place, "init_method's address");
  if (!address.port) {
    throw_error(Errc::invalid_argument, "init_method ", quoted(cat("tcp://", place)),
                " has no port; write tcp://HOST:PORT");
  }
  // torchrun's agent holds that port with its store. The key leaves TORCHELASTIC_RESTART_COUNT out,
  // since each node's agent counts for itself, and a stale listing does no harm.
  if (lowercase(variable("TORCHELASTIC_USE_AGENT_STORE")) == "true" &&
      variable("MASTER_PORT") == cat(*address.port)) {
    options.lookup = "store://" + address.text();
    return;
  }
  options.address = address.text();
  // Some versions of Kubeflow tell the master pod `localhost`, and the workers its Service's name.
  if (method.scheme == "env" && options.rank == 0 && address.host == "localhost" &&
      variable("HOSTNAME").ends_with("-master-0")) {
    options.listen_address = "0.0.0.0";
  }
}

WorldOptions make_options(const StartupOptions& given) {
  InitMethod method = parse_init_method(unquoted(given.init_method));
  if (given.rank) method.rank = Number{*given.rank, "rank"};
  if (given.size) method.size = Number{*given.size, "size"};
  const Number rank = method.rank ? *method.rank : required(&Launcher::rank, "rank");
  const Number size = method.size ? *method.size : required(&Launcher::size, "size");
  if (size.value < 1) {
    throw_error(Errc::invalid_argument, size.source, " is ", size.value,
                ", but must be at least 1");
  }
  if (rank.value < 0 || rank.value >= size.value) {
    throw_error(Errc::invalid_argument, rank.source, " is ", rank.value, ", but ", size.source,
                " is ", size.value, ", so ranks go from 0 to ", size.value - 1);
  }

  WorldOptions options{.name = given.name, .rank = rank.value, .size = size.value};
  locate_host(method, unquoted(given.address), options);
  if (std::string job = job_of(rank.value, size.value); lowercase(job) != "none") {
    options.job = std::move(job);
  }
  options.network_interface = variable("GLOO_SOCKET_IFNAME");
  // Otherwise rank 0 would listen on all interfaces, for nobody.
  if (options.network_interface.empty() && !options.lookup.empty() &&
      all_ranks_are_here(rank, size.value)) {
    options.network_interface = "lo";
  }
  return options;
}

}  // namespace
}  // namespace detail

WorldOptions options_from_env(const StartupOptions& given) { return detail::make_options(given); }

std::optional<int> local_rank_from_env() {
  const auto number = detail::from_launcher(&detail::Launcher::local_rank);
  return number ? std::optional(number->value) : std::nullopt;
}

}  // namespace manyworld
