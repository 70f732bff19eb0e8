#pragma once

// A replica's process, from both sides. The Supervisor starts it as `nybble replica`, and it serves HTTP to the front
// alone, on a Unix socket that it inherits. That socket's name is abstract, so nothing is left on disk.

#include <sys/types.h>
#include <sys/un.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace nybble::server {

// Where a replica finds its socket, bound but not yet listening.
inline constexpr int kReplicaSocket = 3;

// An open file that closes with this object.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

struct ReplicaCommand {
  std::vector<std::string> arguments;  // after `nybble replica`
  std::string variable;                // NAME=VALUE to set for it, or empty
};

class ReplicaProcess {
 public:
  // Call it on the main thread: the replica ends when the thread that started it does.
  explicit ReplicaProcess(const ReplicaCommand& command);
  ReplicaProcess(const ReplicaProcess&) = delete;
  ReplicaProcess& operator=(const ReplicaProcess&) = delete;
  // Kills it and its ranks.
  ~ReplicaProcess();

  // Never waits. There is no connection until the replica has loaded its model, or while too many wait for it.
  Descriptor connect() const;
  // Has it fail its open requests and exit.
  void ask_to_end() const;
  void kill() const;
  // How it has ended, such as "died of signal 9 (Killed)", if it has.
  std::optional<std::string> ending() const;
  // After kill(): whether it and its ranks are gone, and so hold no more of a GPU's memory. Never waits.
  bool reap();

 private:
  Descriptor last_words_;
  sockaddr_un address_{};
  unsigned address_bytes_ = sizeof address_;
  pid_t id_ = 0;
  bool is_reaped_ = false;  // its id may then be another's
};

// Whether the other end of a Unix socket is this user's. Anyone on the machine can reach an abstract name.
bool is_own_user(int socket);

// For the replica itself. The first makes it end with the front, and fails if no front has started it.
void join_front();
void leave_last_words(std::string_view cause);

}  // namespace nybble::server
