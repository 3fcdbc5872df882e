// The sender of both demos.
#pragma once

#include <thread>

#include "common/line_printer.hpp"

namespace demo {

/// Sends a tensor that holds this sender's number to rank 0, every `--interval` and through any
/// number of restarts of rank 0. The thread ends when the world closes.
[[nodiscard]] std::jthread start_sender(const mw::World& world, const Options& options,
                                        LinePrinter& printer);

}  // namespace demo
