#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "checkpoint/hub/hub.h"
#include "engine/plan.h"

namespace nybble::cli {

// The options of every command that loads a model.
struct ModelOptions {
  std::string model;
  std::string revision = "main";
  std::string device = "auto";
  std::string dtype = "auto";
  std::string load_format = "auto";
  std::string kv_cache_dtype = "auto";
  int tensor_parallel_size = 1;
  int threads = 0;
  EngineOptions engine;

  // The engine's options, with what follows from the flags above and from the environment.
  EngineOptions resolved() const;

  // The model's folder. With dummy weights, no more than `without_weights` is downloaded.
  std::filesystem::path fetch(Fetch without_weights) const;
  // Downloads no weights, and goes by config.json alone if they are not there.
  Plan plan_from_headers(const Platform& platform) const;
};

// Where `tune` stores its tiles, and every command finds them.
std::filesystem::path tiles_file();

// Writes to standard output at once, and fails if that cannot be done.
void print(std::string_view text);

}  // namespace nybble::cli
