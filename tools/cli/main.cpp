// The `manyworld` command: picks the subcommand, and turns errors into exit statuses.
#include <cstdlib>
#include <iostream>

#include "cli/flags.hpp"
#include "cli/run.hpp"
#include "cli/status.hpp"
#include "core/text.hpp"
#include "process/interrupts.hpp"
#include "process/output.hpp"
#include "text/arguments.hpp"

namespace manyworld::cli {
namespace {

int complain(const std::string& what, int status) {
  tools::print_stderr_line("manyworld: " + detail::printable(what));
  return status;
}

int show_status(const StatusOptions& options) {
  const Result<ManagerStatus> status = fetch_status(options.address, options.fetch);
  if (!status) {
    const bool usage = status.error().code == Errc::invalid_argument;
    return complain(status.error().message(), usage ? tools::usage_status : EXIT_FAILURE);
  }
  if (options.format == StatusOptions::Format::json) {
    std::cout << status_json(*status) << '\n';
  } else if (options.format == StatusOptions::Format::prometheus) {
    std::cout << status_metrics(*status);
  } else {
    for (const std::string& line : status_table(*status)) std::cout << line << '\n';
  }
  return std::cout.flush() ? EXIT_SUCCESS : complain("cannot write the status", EXIT_FAILURE);
}

int dispatch(const std::vector<std::string>& words) {
  try {
    tools::prepare_process();
    const auto parsed = parse_flags(words);
    if (const auto* options = std::get_if<RunOptions>(&parsed)) return run(*options);
    if (const auto* options = std::get_if<StatusOptions>(&parsed)) return show_status(*options);
    return std::get<int>(parsed);
  } catch (const tools::Interrupted& interrupted) {
    tools::die_of(interrupted.signal());
  } catch (const tools::BadArgument& error) {
    return complain(error.what(), tools::usage_status);
  } catch (const std::exception& error) {
    return complain(error.what(), EXIT_FAILURE);
  }
}

}  // namespace
}  // namespace manyworld::cli

int main(int argc, char** argv) { return manyworld::cli::dispatch({argv, argv + argc}); }
