// StoreRejoiner: reports this rank's arrival to each TCPStore that replaces the one it started
// with.
//
// A restarted rank 0 opens an empty store, and torch holds it there until every rank has arrived.
// The surviving ranks never call `init_process_group` again, so a thread does that part for them.
// torch's own client would not do: it logs every failed dial, and cannot be interrupted.
//
// It is exported for the Python package, and is no part of the API.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "manyworld/export.hpp"

namespace manyworld::detail {

class MANYWORLD_API StoreRejoiner {
 public:
  /// `arrival_key` is a counter that only this process adds to. A store in which it is still zero
  /// is a new one, and gets `flags` too. Throws if there is no descriptor or thread to be had.
  StoreRejoiner(std::string host, std::uint16_t port, std::string arrival_key,
                std::vector<std::string> flags);
  StoreRejoiner(const StoreRejoiner&) = delete;
  StoreRejoiner& operator=(const StoreRejoiner&) = delete;
  ~StoreRejoiner() { stop(); }

  /// One more key to set in each new store.
  void add_flag(std::string key);
  /// Tells the thread to end, and does not wait for it.
  void stop() noexcept;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace manyworld::detail
