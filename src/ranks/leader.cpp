#include "ranks/leader.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <mutex>
#include <thread>
#include <vector>

#include "base/log.h"
#include "base/machine.h"
#include "ops/device_error.h"

namespace nybble::ranks {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr auto kPoll = 50ms;
constexpr auto kGrace = 5s;

fs::path installed_program() {
  Dl_info library{};
  ::dladdr(reinterpret_cast<void*>(&installed_program), &library);
  const fs::path own = fs::absolute(library.dli_fname == nullptr ? "." : library.dli_fname);
  for (fs::path folder = own.parent_path(); folder.has_relative_path(); folder = folder.parent_path()) {
    if (fs::exists(folder / "bin/nybble")) return folder / "bin/nybble";
  }
  fail("-tp starts the nybble program, but no folder above {} holds bin/nybble", own.string());
}

pid_t spawn(const fs::path& program, Rank rank, int memory) {
  std::array<std::string, 4> words = {"nybble", "rank", std::to_string(rank.index), std::to_string(rank.count)};
  std::array<char*, 5> arguments = {words[0].data(), words[1].data(), words[2].data(), words[3].data()};
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, memory, kInheritedDescriptor);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  pid_t child = 0;
  const int error = ::posix_spawn(&child, program.c_str(), &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    fail("cannot start rank {} from {}: {}", rank.index, program.string(), std::generic_category().message(error));
  return child;
}

// By rank; 0 for the leader and for those that have been reaped.
struct Children : std::vector<pid_t> {
  Children() : vector(1) {}
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children() { kill_all(); }

  void kill_all() {
    for (const pid_t child : *this) {
      if (child > 0) ::kill(child, SIGKILL);
    }
    for (pid_t& child : *this) {
      while (child > 0 && ::waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
      }
      child = 0;
    }
  }
};

class Leader : public LocalGroup {
 public:
  Leader(int count, bool spins, bool owns_process) : LocalGroup(count, spins), owns_process_(owns_process) {
    const fs::path program = owns_process ? "/proc/self/exe" : installed_program();
    children_.reserve(count);
    for (int index = 1; index < count; ++index) children_.push_back(spawn(program, {index, count}, descriptor()));
    watcher_ = std::thread([this] { watch(); });
  }

  ~Leader() override {
    std::unique_lock lock(mutex_);
    ending_ = true;
    lock.unlock();
    changed_.notify_one();
    watcher_.join();
  }

  std::exception_ptr loss() const override { return has_loss_ ? loss_ : nullptr; }

 private:
  // Whether the group is ending.
  bool pause(std::chrono::milliseconds time) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, time, [&] { return ending_; });
  }

  std::string cause_of_death(int index, int status) const {
    if (WIFSIGNALED(status))
      return fmt::format("rank {} died of signal {} ({})", index, WTERMSIG(status), ::strsignal(WTERMSIG(status)));
    if (reason_of(index).empty()) return fmt::format("rank {} exited with status {}", index, WEXITSTATUS(status));
    return fmt::format("rank {} failed: {}", index, reason_of(index));
  }

  // Ranks that fail because another has died are slower to, so of those found together a signal goes first.
  void look_for_loss() {
    std::optional<std::pair<int, int>> first;
    for (int index = 1; index < std::ssize(children_); ++index) {
      int status = 0;
      if (::waitpid(children_[index], &status, WNOHANG) == 0) continue;
      children_[index] = 0;
      if (!first || (WIFSIGNALED(status) && !WIFSIGNALED(first->second))) first = {index, status};
    }
    if (first) throw DeviceError(cause_of_death(first->first, first->second));
  }

  void watch() {
    try {
      while (!pause(kPoll)) look_for_loss();
      return;
    } catch (const std::exception&) {
      loss_ = std::current_exception();
    }
    has_loss_ = true;
    children_.kill_all();
    if (!owns_process_ || pause(kGrace)) return;
    log_failure("stopping", loss_);
    std::_Exit(1);
  }

  bool owns_process_;
  Children children_;
  std::exception_ptr loss_;
  std::atomic<bool> has_loss_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool ending_ = false;
  std::thread watcher_;
};

volatile std::sig_atomic_t interrupted = 0;

}  // namespace

std::unique_ptr<RankGroup> start_followers(int count, int threads_a_rank, bool owns_process) {
  return std::make_unique<Leader>(count, count * threads_a_rank <= usable_cores(), owns_process);
}

void end_with_leader(const LocalGroup& group) {
  // Ctrl-C reaches all ranks, and is the leader's to act on.
  std::signal(SIGINT, [](int) { interrupted = 1; });
  std::thread([leader = group.leader(), speaks = group.rank().index == 1] {
    while (::getppid() == leader) std::this_thread::sleep_for(kPoll);
    if (speaks && interrupted == 0) log_line("error", "rank 0 has died, so the others stop");
    std::_Exit(1);
  }).detach();
}

}  // namespace nybble::ranks
