// Starts, signals, reads and reaps a child process.
#include "process/child.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <future>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "process/descriptor.hpp"
#include "process/side_groups.hpp"

namespace manyworld::tools {
namespace {

using namespace std::chrono_literals;
using Clock = Child::Clock;

std::vector<std::string> environment_with(const std::map<std::string, std::string>& extra) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!extra.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : extra) entries.emplace_back(name).append("=").append(value);
  return entries;
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& string : strings) pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

/// All that the child needs between fork and exec, where it may neither allocate nor lock.
struct Launch {
  const ChildOptions& options;
  std::vector<char*> argv;
  std::vector<char*> environment;
  pid_t parent;
  int input;
  int output;
  int errors;
  /// Gets errno if the exec fails, and is closed by one that succeeds.
  int failure;
};

void redirect(int from, int to) noexcept {
  // They are equal if the parent runs with that standard stream closed.
  if (from != to) ::dup2(from, to);
  ::fcntl(to, F_SETFD, 0);
}

/// A background group that touches its terminal is stopped for good. With none, a prompt fails.
void leave_terminal() noexcept {
  const int terminal = ::open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (terminal >= 0) {
    ::ioctl(terminal, TIOCNOTTY);
    ::close(terminal);
  }
  // Discards a Ctrl-Z that came to the parent's group since the fork. The parent acts on it.
  std::signal(SIGTSTP, std::signal(SIGTSTP, SIG_IGN));
}

[[noreturn]] void become_program(const Launch& launch) noexcept {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != launch.parent) ::_exit(127);
  if (launch.options.own_process_group || launch.options.whole_group) ::setpgid(0, 0);
  if (launch.options.whole_group) leave_terminal();

  redirect(launch.input, STDIN_FILENO);
  if (launch.options.capture != Capture::nothing) redirect(launch.output, STDOUT_FILENO);
  if (launch.options.capture == Capture::output_and_errors) redirect(launch.output, STDERR_FILENO);
  if (launch.options.capture == Capture::separately) redirect(launch.errors, STDERR_FILENO);

  for (const int number : {SIGINT, SIGTERM, SIGQUIT, SIGPIPE}) std::signal(number, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);

  ::execvpe(launch.argv[0], launch.argv.data(), launch.environment.data());
  const int error = errno;
  [[maybe_unused]] const ssize_t written = ::write(launch.failure, &error, sizeof error);
  ::_exit(127);
}

pid_t fork_program(const Launch& launch) {
  const pid_t pid = ::fork();
  if (pid < 0) fail(errno, "cannot fork");
  if (pid == 0) become_program(launch);
  return pid;
}

/// Once either end of this pipe closes, the kernel sends SIGKILL to the group. That works when this
/// process is killed too, and cannot hit a later group with the same number.
Pipe tether_to(pid_t group) {
  Pipe tether = make_pipe();
  for (const int end : {tether.reader.get(), tether.writer.get()}) {
    if (::fcntl(end, F_SETOWN, -group) != 0 || ::fcntl(end, F_SETSIG, SIGKILL) != 0 ||
        ::fcntl(end, F_SETFL, O_ASYNC) != 0) {
      break;  // Where a sandbox lacks this, only signals that are sent by hand reach the group.
    }
  }
  return tether;
}

ExitStatus status_from(int raw) {
  return WIFEXITED(raw) ? ExitStatus{.code = WEXITSTATUS(raw)}
                        : ExitStatus{.signal = WTERMSIG(raw)};
}

/// Sleeps a little longer each time, so that short waits are prompt and long ones cheap.
class Backoff {
 public:
  void sleep() {
    std::this_thread::sleep_for(pause_);
    pause_ = std::min<Clock::duration>(pause_ * 2, 2ms);
  }

 private:
  Clock::duration pause_ = 50us;
};

}  // namespace

struct Child::State {
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (pid > 0) kill();
    release_keeper.set_value();
    if (keeper.joinable()) keeper.join();
  }

  /// The kernel sends the parent-death signal when the forking *thread* ends. So unless that is the
  /// main thread, the fork is made on one that lasts as long as the Child.
  void start(const Launch& launch) {
    if (::syscall(SYS_gettid) == launch.parent) {
      pid = fork_program(launch);
      return;
    }
    std::packaged_task<pid_t()> task([&launch] { return fork_program(launch); });
    std::future<pid_t> forked = task.get_future();
    keeper = std::thread([run = std::move(task), released = release_keeper.get_future()]() mutable {
      run();
      released.wait();
    });
    pid = forked.get();
  }

  void signal(pid_t target, int number) {
    const std::lock_guard lock(process_mutex);
    if (status) return;
    if (tether.reader.is_open()) side_groups.signal(pid, number);
    ::kill(tether.reader.is_open() ? -pid : target, number);
  }

  std::optional<ExitStatus> try_reap() {
    const std::lock_guard lock(process_mutex);
    if (status) return status;
    if (!leader_status) {
      int raw = 0;
      const pid_t reaped = ::waitpid(pid, &raw, WNOHANG);
      if (reaped < 0) leader_status = ExitStatus{};  // SIGCHLD is ignored: the kernel reaped it.
      if (reaped == pid) leader_status = status_from(raw);
    }
    const bool group_lives = tether.reader.is_open() && reap_group();
    const SideGroups::Reaped side = side_groups.reap();
    if (!leader_status) return std::nullopt;
    if (side.last_status) last_member_status = status_from(*side.last_status);
    const bool wrapper_died = passed_on.contains(leader_status->signal);
    if ((group_lives || side.any_left) && (wrapper_died || asked_to_stop)) return std::nullopt;
    status = leader_status;
    if (wrapper_died && last_member_status) {
      status = last_member_status;
      status->wrapper_signal = leader_status->signal;
    }
    if (group_lives || side.any_left) side_groups.signal(pid, SIGKILL);
    tether = {};
    return status;
  }

  /// Reaps the group's adopted members that have ended, and returns whether any is left. One that
  /// is left keeps the group's number from being used again.
  bool reap_group() {
    for (;;) {
      int raw = 0;
      const pid_t reaped = ::waitpid(-pid, &raw, WNOHANG);
      if (reaped <= 0) return reaped == 0;
      if (reaped == pid) {
        leader_status = status_from(raw);
      } else if (leader_status) {
        last_member_status = status_from(raw);
      }
    }
  }

  ExitStatus kill() {
    signal(pid, SIGKILL);
    for (Backoff backoff;; backoff.sleep()) {
      if (const std::optional<ExitStatus> ended = try_reap()) return *ended;
    }
  }

  bool is_stopped() {
    const std::lock_guard lock(process_mutex);
    siginfo_t info{};
    const idtype_t scope = tether.reader.is_open() ? P_PGID : P_PID;
    return !status &&
           ::waitid(scope, static_cast<id_t>(pid), &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 &&
           info.si_pid != 0;
  }

  pid_t pid = -1;
  std::promise<void> release_keeper;
  std::thread keeper;

  std::mutex process_mutex;
  std::optional<ExitStatus> status;
  std::optional<ExitStatus> leader_status;
  /// Of the last member of the group that has ended after its leader.
  std::optional<ExitStatus> last_member_status;
  std::set<int> passed_on;
  bool asked_to_stop = false;
  Pipe tether;
  SideGroups side_groups;

  std::mutex output_mutex;
  LineReader output;
  LineReader errors;

  std::mutex input_mutex;
  Descriptor input;
};

std::string own_executable() { return std::filesystem::read_symlink("/proc/self/exe").string(); }

void adopt_orphans() { ::prctl(PR_SET_CHILD_SUBREAPER, 1); }

std::string to_string(ExitStatus status) {
  return status.signal != 0 ? "was killed by signal " + std::to_string(status.signal)
                            : "exited with status " + std::to_string(status.code);
}

Child::Child(const ChildOptions& options) : state_(std::make_unique<State>()) {
  if (options.argv.empty()) fail(EINVAL, "no program to start");
  std::vector<std::string> argv = options.argv;
  std::vector<std::string> environment = environment_with(options.environment);
  Pipe input = make_socket_pair();
  Pipe output = options.capture == Capture::nothing ? Pipe{} : make_pipe();
  Pipe errors = options.capture == Capture::separately ? make_pipe() : Pipe{};
  Pipe failure = make_pipe();

  state_->start({.options = options,
                 .argv = pointers_to(argv),
                 .environment = pointers_to(environment),
                 .parent = ::getpid(),
                 .input = input.reader.get(),
                 .output = output.writer.get(),
                 .errors = errors.writer.get(),
                 .failure = failure.writer.get()});
  state_->input = std::move(input.writer);
  state_->output.source = std::move(output.reader);
  state_->errors.source = std::move(errors.reader);

  failure.writer.close();
  int error = 0;
  while (::read(failure.reader.get(), &error, sizeof error) < 0 && errno == EINTR) {
  }
  if (error != 0) fail(error, "cannot start " + options.argv[0]);
  if (options.whole_group) state_->tether = tether_to(state_->pid);
}

Child::Child(Child&& other) noexcept = default;
Child& Child::operator=(Child&& other) noexcept = default;
Child::~Child() = default;

pid_t Child::pid() const noexcept { return state_->pid; }

bool Child::reaps_group(pid_t group) const {
  const std::lock_guard lock(state_->process_mutex);
  return group == state_->pid || state_->side_groups.contains(group);
}

void Child::signal(int number) { state_->signal(pid(), number); }

void Child::signal_group(int number) { state_->signal(-pid(), number); }

void Child::pass_on(int number) {
  {
    const std::lock_guard lock(state_->process_mutex);
    state_->passed_on.insert(number);
  }
  signal(number);
}

void Child::ask_to_stop(int number) {
  {
    const std::lock_guard lock(state_->process_mutex);
    state_->asked_to_stop = true;
  }
  pass_on(number);
}

ExitStatus Child::kill() { return state_->kill(); }

void Child::freeze() {
  for (Backoff backoff; !state_->is_stopped() && !state_->try_reap(); backoff.sleep()) {
    signal(SIGSTOP);
  }
}

void Child::thaw() {
  // SIGCONT would cancel the stop that a tracer waits for, and so hang LeakSanitizer at exit.
  if (state_->is_stopped()) signal(SIGCONT);
}

std::optional<ExitStatus> Child::wait_for(Clock::duration timeout) {
  const Clock::time_point start = Clock::now();
  for (Backoff backoff;;) {
    const std::optional<ExitStatus> status = state_->try_reap();
    if (status || Clock::now() - start >= timeout) return status;
    // If the lock is taken, another thread is already emptying the pipe.
    std::unique_lock lock(state_->output_mutex, std::try_to_lock);
    if (lock && (state_->output.fill(Clock::now()) || state_->errors.fill(Clock::now()))) continue;
    lock = {};
    backoff.sleep();
  }
}

std::optional<std::string> Child::read_line(Clock::time_point deadline) {
  const std::lock_guard lock(state_->output_mutex);
  return state_->output.read_line(deadline);
}

std::optional<std::string> Child::read_error_line(Clock::time_point deadline) {
  const std::lock_guard lock(state_->output_mutex);
  return state_->errors.read_line(deadline);
}

std::array<int, 2> Child::output_descriptors() const {
  const std::lock_guard lock(state_->output_mutex);
  return {state_->output.source.get(), state_->errors.source.get()};
}

bool Child::output_ended() const {
  const std::lock_guard lock(state_->output_mutex);
  return state_->output.ended() && state_->errors.ended();
}

void Child::close_output() {
  const std::lock_guard lock(state_->output_mutex);
  state_->output.source.close();
}

bool Child::write(std::string_view text) {
  const std::lock_guard lock(state_->input_mutex);
  while (!text.empty()) {
    const ssize_t size = ::send(state_->input.get(), text.data(), text.size(), MSG_NOSIGNAL);
    if (size < 0 && errno != EINTR) return false;
    if (size > 0) text.remove_prefix(static_cast<std::size_t>(size));
  }
  return true;
}

void Child::close_input() {
  const std::lock_guard lock(state_->input_mutex);
  state_->input.close();
}

}  // namespace manyworld::tools
