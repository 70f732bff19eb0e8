#include "options/wrong_model.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <set>

#include "base/error.h"
#include "base/strings.h"

namespace nybble::options {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSafetensorsOnly =
    "nybble reads safetensors: name the model that this was made from, and add -q int4 to quantize it as it loads";

// By its content, since Ollama's files have no extension.
bool is_gguf(const fs::path& file) {
  std::array<char, 4> magic{};
  std::ifstream(file, std::ios::binary).read(magic.data(), magic.size());
  return std::string_view(magic.data(), magic.size()) == "GGUF";
}

void refuse_wrong_folder(const std::string& folder, bool needs_weights) {
  std::error_code unreadable;  // which the loader will report
  const auto holds = [&](const char* name) { return fs::exists(folder + "/" + name, unreadable); };
  if (holds("config.json")) {
    if (!needs_weights || holds("model.safetensors") || holds("model.safetensors.index.json")) return;
  } else if (holds("adapter_config.json")) {
    fail("{} holds a LoRA adapter and no model; serve its base model with --enable-lora --lora-modules NAME=FOLDER",
         folder);
  } else if (holds("snapshots") && holds("blobs")) {
    fail("{} is an entry of the Hugging Face cache; give the model's id, or a folder inside its snapshots", folder);
  }
  std::set<std::string> names;
  for (fs::directory_iterator entry(folder, unreadable), end; !unreadable && entry != end; entry.increment(unreadable))
    names.insert(ascii_lower(entry->path().filename().string()));
  const auto has = [&](std::string_view start, std::string_view ending) {
    return std::ranges::any_of(
        names, [&](const std::string& name) { return name.starts_with(start) && name.ends_with(ending); });
  };
  if (has("", ".safetensors")) return;
  if (has("", ".gguf")) fail("{} holds GGUF weights; {}", folder, kSafetensorsOnly);
  if (has("pytorch_model", ".bin") || has("", ".pth"))
    fail("{} holds PyTorch's pickled weights; nybble reads safetensors, which save_pretrained() writes", folder);
}

}  // namespace

void refuse_wrong_path(const std::string& model, bool needs_weights) {
  std::error_code absent;
  const fs::file_status status = fs::status(model, absent);
  if (fs::is_directory(status)) refuse_wrong_folder(model, needs_weights);
  if (fs::is_regular_file(status) && is_gguf(model)) fail("{} is a GGUF file; {}", model, kSafetensorsOnly);
}

std::string hint_for_name(const std::string& model) {
  const std::string name = ascii_lower(model);
  if (name.find("gguf") != std::string::npos) return fmt::format("if it is GGUF, {}", kSafetensorsOnly);
  if (name.find("://") != std::string::npos) return "give the id and not the URL";
  if (name.find(':') != std::string::npos) return "a name with a tag, as Ollama's are, is no Hugging Face id";
  if (name.find(' ') != std::string::npos && name.find('/') == std::string::npos)
    return "MODEL comes before any prompt";
  return "";
}

}  // namespace nybble::options
