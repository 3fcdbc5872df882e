// The `manyworld` command: picks the subcommand, and turns errors into exit statuses.
#include <cstdlib>
#include <iostream>

#include "cli/flags.hpp"
#include "cli/run.hpp"
#include "cli/status.hpp"
#include "core/text.hpp"
#include "manyworld/metrics.hpp"
#include "process/interrupts.hpp"
#include "process/output.hpp"
#include "text/arguments.hpp"

namespace manyworld::cli {
namespace {

int complain(const std::string& what, int status) {
  tools::remark("manyworld: " + detail::printable(what));
  return status;
}

int dispatch(const std::vector<std::string>& words) {
  try {
    tools::prepare_process();
    const auto parsed = parse_flags(words);
    if (const auto* options = std::get_if<RunOptions>(&parsed)) return run(*options);
    if (const auto* options = std::get_if<StatusOptions>(&parsed))
      return complain("cannot ask " + options->address + ": the library has no status query yet",
                      EXIT_FAILURE);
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
