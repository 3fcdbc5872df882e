// Member: a replica's process, as the run sees it.
#pragma once

#include "process/child.hpp"
#include "serving/stateful/common.hpp"

namespace manyworld::stateful {

/// Each call throws if the replica has reported a violation.
class Member {
 public:
  Member(const Options& options, Role role);

  Usage usage();
  void freeze() { process_.freeze(); }
  void thaw() { process_.thaw(); }
  void kill();
  /// Returns once it has left.
  void drain();

  [[nodiscard]] const Role& role() const noexcept { return role_; }

 private:
  void require_no_more_output();

  Role role_;
  tools::Child process_;
};

}  // namespace manyworld::stateful
