#include "base/machine.h"

#include <fmt/core.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>

#include "base/folders.h"
#include "base/strings.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

// Number `index` of a file of numbers. Control groups write "max" or -1 for no limit.
std::optional<double> read_number(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  double value = 0;
  for (int i = 0; i <= index; ++i) file >> value;
  return file && value > 0 ? std::optional(value) : std::nullopt;
}

template <typename T>
void tighten(std::optional<T>& limit, double value) {
  if (!limit || value < static_cast<double>(*limit)) limit = static_cast<T>(value);
}

void apply_group(const fs::path& group, ContainerLimits& limits) {
  const auto apply_quota = [&](std::optional<double> quota, std::optional<double> period) {
    if (quota && period) tighten(limits.cpus, *quota / *period);
  };
  apply_quota(read_number(group / "cpu.max"), read_number(group / "cpu.max", 1));
  apply_quota(read_number(group / "cpu.cfs_quota_us"), read_number(group / "cpu.cfs_period_us"));
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    if (const auto bytes = read_number(group / name)) tighten(limits.memory_bytes, *bytes);
  }
}

int physical_cores() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return static_cast<int>(::sysconf(_SC_NPROCESSORS_ONLN));
  std::set<int> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::ifstream siblings(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    int first_sibling = 0;
    cores.insert(siblings >> first_sibling ? first_sibling : cpu);
  }
  return static_cast<int>(cores.size());
}

fs::path home() { return environment_variable("HOME").value_or("."); }

}  // namespace

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? std::optional<std::string>(value) : std::nullopt;
}

void close_descriptors_above(int last) {
  for (const std::string& name : names_in("/proc/self/fd")) {
    if (const int number = std::stoi(name); number > last) ::close(number);
  }
}

fs::path expand_home(const std::string& path) {
  return path == "~" || path.starts_with("~/") ? fs::path(home() += path.substr(1)) : fs::path(path);
}

std::optional<fs::path> environment_path(const char* name) {
  const std::optional<std::string> value = environment_variable(name);
  return value ? std::optional(expand_home(*value)) : std::nullopt;
}

fs::path cache_home() { return environment_path("XDG_CACHE_HOME").value_or(home() / ".cache"); }

bool environment_flag(const char* name) {
  const std::string value = ascii_lower(environment_variable(name).value_or(""));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

ContainerLimits container_limits(const fs::path& root) {
  ContainerLimits limits;
  std::ifstream memberships(root / "proc/self/cgroup");
  // Each line is ID:CONTROLLERS:PATH; version 2 names no controllers.
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    fs::path group = root / "sys/fs/cgroup" / (controllers.empty() ? "." : controllers);
    apply_group(group, limits);
    for (const fs::path& part : fs::path(path).relative_path()) apply_group(group /= part, limits);
  }
  return limits;
}

int usable_cores() {
  const int cores = physical_cores();
  // Rounded down: a thread that the quota throttles makes all the others wait.
  const double quota = container_limits().cpus.value_or(cores);
  return std::max(1, static_cast<int>(std::min<double>(cores, quota)));
}

uint64_t usable_memory() {
  const uint64_t physical = static_cast<uint64_t>(::sysconf(_SC_PHYS_PAGES)) * ::sysconf(_SC_PAGESIZE);
  return std::min(physical, container_limits().memory_bytes.value_or(physical));
}

}  // namespace nybble
