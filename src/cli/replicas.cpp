// `serve` with --data-parallel-size, and `nybble replica`, which that starts once for each replica.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "backends/registry/registry.h"
#include "base/files.h"
#include "base/json_value.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "cli/replica_shares.h"
#include "options/serve_environment.h"
#include "ranks/mpi_group.h"
#include "server/replicas/front.h"

namespace nybble::cli {
namespace {

std::vector<std::string> names_of_devices(const Platform& first) {
  if (first.device == Device::kCpu) return {"cpu"};
  std::vector<std::string> names;
  if (first.device == Device::kCuda) {
    names = split_list(environment_variable("CUDA_VISIBLE_DEVICES").value_or(""));
    while (std::ssize(names) < first.devices) names.push_back(std::to_string(names.size()));
    names.resize(first.devices);
    return names;
  }
  for (const FoundDevice& found : find_devices()) {
    const Platform& other = found.platform;
    if (std::tie(other.device, other.name, other.driver) == std::tie(first.device, first.name, first.driver) &&
        other.index >= first.index)
      names.push_back(found.flag);
  }
  return names;
}

Json describe_devices(const std::string& flag, int ranks) {
  try {
    const Platform first = detect_platform(flag);
    return {{"kind", first.device}, {"names", names_of_devices(first)}, {"memory", least_free_memory(first, ranks)}};
  } catch (const std::exception&) {
    return {{"error", cause_of(std::current_exception())}};
  }
}

// A child looks, since whoever asks a GPU for its free memory holds some of it for good. No other thread may run yet.
Devices survey_devices(const std::string& flag, int ranks) {
  const server::Descriptor report(::memfd_create("nybble-devices", MFD_CLOEXEC));
  const pid_t child = report ? ::fork() : -1;
  if (child < 0) fail("cannot look for devices: {}", std::generic_category().message(errno));
  if (child == 0) {
    const std::string text = describe_devices(flag, ranks).dump(-1, ' ', false, Json::error_handler_t::replace);
    std::_Exit(::write(report.get(), text.data(), text.size()) < 0 ? 1 : 0);
  }
  while (::waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  const std::string text = read_file(fmt::format("/proc/self/fd/{}", report.get()));
  if (text.empty()) fail("the search for devices crashed; try `nybble devices`");
  const Json found = parse_json(text, "the list of devices");
  if (found.contains("error")) throw Error(found["error"].get<std::string>());
  return {found["kind"].get<Device>(), found["names"].get<std::vector<std::string>>(), found["memory"].get<uint64_t>()};
}

// The front and each replica get an equal part, since a request passes through two of them.
ServingOptions with_share_of_memory(const options::ServeCommand& command) {
  ServingOptions serving = command.serving;
  serving.max_request_memory = serving.max_request_memory.value_or(usable_memory() / 4) / (command.replicas + 1);
  return serving;
}

// The words are INDEX, DEVICE and MEMORY, and then those of `serve`.
void serve_as_replica(const std::vector<std::string>& words) {
  constexpr int kOwnWords = 3;
  if (words.size() <= kOwnWords) fail("a replica lacks its arguments");
  const int index = std::stoi(words[0]);
  options::ServeCommand command =
      options::parse_serve_command({words.begin() + kOwnWords, words.end()}, options::read_environment(environ));
  ModelOptions& model = command.model;
  model.device = words[1];
  model.memory_share = std::stoull(words[2]);
  model.threads = std::max(1, (model.threads > 0 ? model.threads : usable_cores()) / command.replicas);
  model.engine.ranks.owns_process = true;
  ServingOptions serving = with_share_of_memory(command);
  // Or two requests with no seed of their own could get the same one.
  if (serving.seed) serving.seed = *serving.seed ^ index;
  const server::Options front{.drain_seconds = command.listen.drain_seconds,
                              .logs_requests = !command.listen.disables_access_log,
                              .unlogged_paths = split_list(command.listen.unlogged_paths)};
  serve(model, serving, server::replica_options(front, index));
}

}  // namespace

void serve_replicas(const options::ServeCommand& command, const std::vector<std::string>& arguments,
                    const server::Options& options) {
  if (ranks::mpi_launch()) fail("replicas stay on one machine, so --data-parallel-size does not go with mpirun");
  const int ranks = command.model.tensor_parallel_size;
  const Devices devices = survey_devices(command.model.device, command.replicas * ranks);
  if (devices.kind != Device::kCpu && command.replicas * ranks > std::ssize(devices.names))
    warning("the {} replicas have too few GPUs, and so share their memory and time", command.replicas);

  std::vector<server::ReplicaCommand> replicas;
  for (const ReplicaShare& share : share_devices(devices, command.replicas, ranks)) {
    server::ReplicaCommand own{{std::to_string(replicas.size()), share.device, std::to_string(share.memory_bytes)}};
    own.arguments.insert(own.arguments.end(), arguments.begin(), arguments.end());
    if (!share.visible_devices.empty()) own.variable = "CUDA_VISIBLE_DEVICES=" + share.visible_devices;
    replicas.push_back(std::move(own));
  }
  server::HttpServer http(options);
  server::run_front(http, replicas, with_share_of_memory(command), options);
}

void replica(const std::vector<std::string>& arguments) {
  server::join_front();
  try {
    serve_as_replica(arguments);
  } catch (const std::exception&) {
    server::leave_last_words(cause_of(std::current_exception()));
    std::_Exit(1);
  }
}

}  // namespace nybble::cli
