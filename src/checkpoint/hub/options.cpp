#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <initializer_list>

#include "base/error.h"
#include "base/files.h"
#include "base/machine.h"
#include "checkpoint/hub/hub.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

// The first of these variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names, std::string fallback = "") {
  for (const char* name : names) {
    if (const auto value = environment_variable(name)) return *value;
  }
  return fallback;
}

std::string stored_token(const fs::path& file) {
  try {
    return read_text_file(file);
  } catch (const Error&) {
    return "";  // most models need none, and the error for those that do says how to give one
  }
}

}  // namespace

void HubOptions::set_token(std::string text) {
  std::erase_if(text, [](unsigned char c) { return std::isspace(c); });
  token = std::move(text);
}

HubOptions HubOptions::from_environment() {
  HubOptions options;
  options.endpoint = variable({"HF_ENDPOINT"}, options.endpoint);
  const fs::path home = environment_path("HF_HOME").value_or(cache_home() / "huggingface");
  options.cache =
      environment_path("HF_HUB_CACHE").value_or(environment_path("HUGGINGFACE_HUB_CACHE").value_or(home / "hub"));

  if (!environment_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
    const std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
    options.set_token(token.empty() ? stored_token(environment_path("HF_TOKEN_PATH").value_or(home / "token")) : token);
  }

  options.offline =
      environment_flag(environment_variable("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE");
  options.certificates = Certificates::find();
  const long timeout = std::strtol(variable({"HF_HUB_DOWNLOAD_TIMEOUT"}).c_str(), nullptr, 10);
  if (timeout > 0) options.timeout_seconds = static_cast<int>(std::min(timeout, 86'400L));
  return options;
}

}  // namespace nybble
