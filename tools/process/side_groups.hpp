// SideGroups: the process groups that a child's descendants have made for themselves.
#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <set>

namespace manyworld::tools {

/// `timeout` and a shell with job control make such groups, and a signal to the child's own group
/// misses them. A process that has started a session is a daemon, and is left alone. It needs
/// `adopt_orphans`, and its owner's lock.
class SideGroups {
 public:
  /// Call it before `main_group`, the child's own, gets the signal: its descendants can be traced
  /// only while it lives. SIGKILL, SIGSTOP and SIGCONT go out at once. Any other signal is for a
  /// group's parent to pass on, and is sent only if that ends.
  void signal(pid_t main_group, int number);

  struct Reaped {
    bool any_left = false;
    /// As `waitpid` gave it.
    std::optional<int> last_status;
  };
  /// Sends the signals that are owed to groups whose parent has ended, and reaps their members.
  Reaped reap();

  [[nodiscard]] bool contains(pid_t group) const { return owed_signals_.contains(group); }

 private:
  /// By group.
  std::map<pid_t, std::set<int>> owed_signals_;
};

}  // namespace manyworld::tools
