#pragma once

// Turns MODEL, a folder or a Hugging Face id, into a folder, and downloads what is missing. options/ calls it for the
// model, its tokenizer and its drafter.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "base/certificates.h"

namespace nybble {

struct HubOptions {
  std::string endpoint = "https://huggingface.co";
  std::filesystem::path cache;
  std::string token;
  bool offline = false;
  std::string revision = "main";
  Certificates certificates;
  int timeout_seconds = 30;             // how long the server may stay silent
  int retries = 5;                      // of a request that may pass later
  double first_wait_seconds = 0.5;      // which doubles with each retry
  uint64_t range_bytes = 16 << 20;      // of a large file, that one request asks for
  uint64_t xet_bytes = 50'000'000'000;  // the hub may serve a larger file only through Xet

  // Drops the white space that a file or a paste brings along.
  void set_token(std::string text);
  // Reads the variables and the token file that huggingface_hub reads.
  static HubOptions from_environment();
};

// Each value includes those before it.
enum class Fetch : uint8_t {
  kConfig,  // the model's and the quantizer's configs
  kText,    // the generation config, tokenizer and chat templates
  kEverything,
};

// Gets a folder that holds all of a model but its weights, before those are downloaded. It throws to refuse the model.
using DownloadCheck = std::function<void(const std::filesystem::path&)>;

// The directory that holds a model. A hub id is downloaded into huggingface_hub's cache, unless it is there already:
// then no request is made, not even for a newer commit.
std::filesystem::path resolve_model(const std::string& directory_or_hub_id, Fetch fetch, const HubOptions& options,
                                    const DownloadCheck& check = {});
// The same for a LoRA adapter as PEFT saves it.
std::filesystem::path resolve_adapter(const std::string& directory_or_hub_id, const HubOptions& options);

}  // namespace nybble
