#include "server/replicas/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <system_error>

#include "base/error.h"
#include "base/machine.h"

namespace nybble::server {
namespace {

// A file in memory, so that the front can report one error for all replicas.
constexpr int kLastWords = kReplicaSocket + 1;
constexpr const char* kFrontVariable = "NYBBLE_FRONT_PID";

[[noreturn]] void fail_to_start(int error) {
  fail("cannot start a replica: {}", std::generic_category().message(error));
}

// Moves a new file above the numbers that the replica gets, so that handing over one cannot overwrite the other.
Descriptor set_aside(int number) {
  const Descriptor low(number);
  Descriptor high(low ? ::fcntl(number, F_DUPFD_CLOEXEC, kLastWords + 1) : -1);
  if (!high) fail_to_start(errno);
  return high;
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t index = 0; index < words.size(); ++index) pointers[index] = words[index].data();
  return pointers;
}

std::vector<std::string> environment_with(const std::string& variable) {
  std::vector<std::string> entries = {fmt::format("{}={}", kFrontVariable, ::getpid())};
  if (!variable.empty()) entries.push_back(variable);
  const std::string name = variable.substr(0, variable.find('=') + 1);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (name.empty() || !std::string_view(*entry).starts_with(name)) entries.emplace_back(*entry);
  }
  return entries;
}

pid_t spawn_replica(const ReplicaCommand& command, int socket, int last_words) {
  std::vector<std::string> words = {"nybble", "replica"};
  words.insert(words.end(), command.arguments.begin(), command.arguments.end());
  std::vector<std::string> variables = environment_with(command.variable);
  const std::vector<char*> arguments = pointers_to(words);
  const std::vector<char*> environment = pointers_to(variables);

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, socket, kReplicaSocket);
  ::posix_spawn_file_actions_adddup2(&actions, last_words, kLastWords);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  // In a session of its own, it gets no Ctrl-C, and one signal reaches it and all its ranks.
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t child = 0;
  const int error =
      ::posix_spawn(&child, "/proc/self/exe", &actions, &attributes, arguments.data(), environment.data());
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail_to_start(error);
  return child;
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

ReplicaProcess::ReplicaProcess(const ReplicaCommand& command)
    : last_words_(set_aside(::memfd_create("nybble-replica", MFD_CLOEXEC))) {
  const Descriptor socket = set_aside(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  address_.sun_family = AF_UNIX;
  auto* address = reinterpret_cast<sockaddr*>(&address_);
  // Given no name, Linux chooses a free one.
  if (::bind(socket.get(), address, sizeof address_.sun_family) != 0 ||
      ::getsockname(socket.get(), address, &address_bytes_) != 0)
    fail_to_start(errno);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);  // the ranks of a dead replica then become this process's children
  id_ = spawn_replica(command, socket.get(), last_words_.get());
}

ReplicaProcess::~ReplicaProcess() {
  if (is_reaped_) return;
  kill();
  while (::waitpid(-id_, nullptr, 0) > 0 || errno == EINTR) {
  }
}

bool ReplicaProcess::reap() {
  for (pid_t child = 1; child > 0 && !is_reaped_;) {
    child = ::waitpid(-id_, nullptr, WNOHANG);
    is_reaped_ = child < 0;
  }
  return is_reaped_;
}

Descriptor ReplicaProcess::connect() const {
  Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const bool is_connected =
      socket && ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address_), address_bytes_) == 0;
  return is_connected && is_own_user(socket.get()) ? std::move(socket) : Descriptor();
}

// A server's second signal does not wait for its requests. Two of one kind could arrive as one.
void ReplicaProcess::ask_to_end() const {
  ::kill(id_, SIGTERM);
  ::kill(id_, SIGINT);
}

void ReplicaProcess::kill() const { ::kill(-id_, SIGKILL); }

std::optional<std::string> ReplicaProcess::ending() const {
  siginfo_t end{};
  if (::waitid(P_PID, id_, &end, WEXITED | WNOHANG | WNOWAIT) != 0) return "has ended";
  if (end.si_pid == 0) return std::nullopt;
  if (end.si_code != CLD_EXITED)
    return fmt::format("died of signal {} ({})", end.si_status, ::strsignal(end.si_status));
  std::string words(4096, '\0');
  words.resize(std::max<ssize_t>(0, ::pread(last_words_.get(), words.data(), words.size(), 0)));
  return words.empty() ? fmt::format("exited with status {}", end.si_status) : "failed: " + words;
}

bool is_own_user(int socket) {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0 && peer.uid == ::geteuid();
}

void join_front() {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  // This also notices a front that has died before that call.
  if (environment_variable(kFrontVariable) != std::to_string(::getppid()))
    fail("replicas are started by --data-parallel-size, not by hand");
  close_descriptors_above(kLastWords);
  ::prctl(PR_SET_NAME, "nybble");  // ps would show "exe"
}

void leave_last_words(std::string_view cause) {
  [[maybe_unused]] const ssize_t written = ::write(kLastWords, cause.data(), cause.size());
}

}  // namespace nybble::server
