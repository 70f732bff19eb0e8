#pragma once

// What the process may use of this machine: environment variables, the cache folder, and cores and memory within a
// container's limits. Options and back ends take their defaults from it.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace nybble {

// The value of an environment variable, unless it is unset or empty.
std::optional<std::string> environment_variable(const char* name);

// No shell has expanded "~" in a value from a service file or a container's settings.
std::filesystem::path expand_home(const std::string& path);
// environment_variable() for a path.
std::optional<std::filesystem::path> environment_path(const char* name);

// $XDG_CACHE_HOME, or else ~/.cache.
std::filesystem::path cache_home();

// True for 1, true, yes and on, in any letter case.
bool environment_flag(const char* name);

// For a child at its start, which may have inherited its parent's sockets. posix_spawn can do this only from
// glibc 2.34.
void close_descriptors_above(int last);

// What the control groups of a process and their ancestors allow, in either cgroup version.
struct ContainerLimits {
  std::optional<double> cpus;
  std::optional<uint64_t> memory_bytes;
};
ContainerLimits container_limits(const std::filesystem::path& root = "/");

// Physical cores that this process may run on, within its CPU quota.
int usable_cores();

// Physical memory, within the container's limit.
uint64_t usable_memory();

}  // namespace nybble
