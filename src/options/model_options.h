#pragma once

// The model's flags as they were given, and the steps from them to a platform, the engine's options and a downloaded
// folder. Every command and both libraries start from this.

#include <filesystem>
#include <string>

#include "checkpoint/hub/hub.h"
#include "engine/plan.h"
#include "options/speculation_flags.h"

namespace nybble::options {

// The options of every command that loads a model.
struct ModelOptions {
  std::string model;
  std::string revision = "main";
  std::string hub_token;  // this and the next override the environment, unless empty
  std::string download_dir;
  std::string device = "auto";
  std::string dtype = "auto";
  std::string load_format = "auto";
  std::string kv_cache_dtype = "auto";
  int tensor_parallel_size = 1;
  int threads = 0;
  double cpu_offload_gb = 0;
  std::string media_limits;  // --limit-mm-per-prompt
  std::string encoder_tp_mode = "weights";
  PoolingOptions pooling = {"auto"};  // for the commands that can pool
  bool enables_lora = false;
  int max_loras = 1;
  SpeculationFlags speculation;
  EngineOptions engine;
  // Under mpirun: the least that any rank has of its own device's memory.
  std::optional<uint64_t> least_rank_memory;
  // In a replica: the most that it may count on of a device's memory.
  std::optional<uint64_t> memory_share;

  // The device that --device names. All ranks follow one memory plan, so its memory is that of the one with the least.
  Platform platform() const;

  // The engine's options, with what follows from the flags above and from the environment.
  // Downloads the config of any drafter.
  EngineOptions resolved() const;

  HubOptions hub_options() const;
  // The model's folder. With dummy weights, no more than `without_weights` is downloaded. Weights come only once
  // `check` has passed; the default one is that the config can be read.
  std::filesystem::path fetch(Fetch without_weights, const DownloadCheck& check = {}) const;
  // The same for a model that is to run, with its drafter. The check is `first`, and then a plan from the configs.
  // `first` may complete the object that `options` refers to.
  std::filesystem::path fetch_to_run(Fetch without_weights, const Platform& platform, const EngineOptions& options,
                                     const DownloadCheck& first = {}) const;
  // Downloads no weights, and goes by config.json alone if they are not there.
  Plan plan_from_headers(const Platform& platform) const;
};

// Where `tune` stores its tiles, and every command finds them.
std::filesystem::path tiles_file();

}  // namespace nybble::options
