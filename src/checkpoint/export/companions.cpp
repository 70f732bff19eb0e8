#include "checkpoint/export/companions.h"

#include <algorithm>
#include <array>
#include <set>
#include <sstream>

#include "base/files.h"
#include "base/folders.h"
#include "base/json.h"
#include "base/strings.h"
#include "checkpoint/hub/client.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTemplateFolder = "additional_chat_templates";

bool is_companion(const std::string& name) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"added_tokens.json", "audio_tokenizer_config.json", "chat_template.jinja", "chat_template.json",
       "generation_config.json", "merges.txt", "preprocessor_config.json", "processor_config.json",
       "sentencepiece.bpe.model", "special_tokens_map.json", "spiece.model", "tekken.json", "tiktoken.model",
       "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "video_preprocessor_config.json", "vocab.json",
       "vocab.txt"});
  // With any ending such as -MODEL or _zh, as plain text or Markdown.
  constexpr std::array kDocuments = {"readme",       "license",    "licence",
                                     "notice",       "copying",    "use_policy",
                                     "usage_policy", "model_card", "third_party_notices"};
  const std::string lower = ascii_lower(name);
  const fs::path extension = fs::path(lower).extension();
  if (name.starts_with('.')) return false;
  if (std::ranges::count(kNames, lower) > 0 || extension == ".tiktoken" || extension == ".jinja") return true;
  const auto is_kind = [&](std::string_view kind) {
    return lower == kind ||
           (lower.starts_with(kind) && std::string_view(".-_").find(lower[kind.size()]) != std::string_view::npos);
  };
  return (extension.empty() || extension == ".md" || extension == ".txt") && std::ranges::any_of(kDocuments, is_kind);
}

bool holds_weights(const std::string& name) {
  constexpr std::array kEndings = {".safetensors", ".index.json", ".bin",  ".pt", ".pth",
                                   ".ckpt",        ".gguf",       ".onnx", ".h5", ".msgpack"};
  return std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

// A link may lead to a blob of the hub's cache or to a model's file elsewhere, but not to any other file of the user's.
bool is_what_it_is_called(const fs::path& path) {
  const std::string real = follow_links(path).filename();
  return real == path.filename() || hub::is_hash(real) || is_companion(real);
}

// The Python files that an `auto_map` names, as in "tokenization_kimi.TikTokenTokenizer", and those that they import.
std::set<std::string> remote_code(const fs::path& folder, const std::vector<std::string>& names) {
  std::vector<std::string> modules;
  for (const std::string& name : names) {
    if (name != "config.json" && !(name.ends_with("_config.json") && is_companion(name))) continue;
    if (!fs::is_regular_file(folder / name)) continue;
    const std::string text = read_file(folder / name);
    if (text.find("\"auto_map\"") == std::string::npos) continue;
    const Setting map = Setting::parse(text, folder / name)["auto_map"];
    std::vector<Setting> classes = map.is_object() ? std::vector<Setting>{} : map.items();
    for (const auto& [kind, entry] : (map.is_object() ? map : Setting()).entries())
      std::ranges::copy(entry.items(), std::back_inserter(classes));
    for (const Setting& entry : classes) modules.push_back(entry.as<std::string>());
  }
  std::set<std::string> files;
  while (!modules.empty()) {
    const std::string file = modules.back().substr(0, modules.back().find_first_of(".,")) + ".py";
    modules.pop_back();
    if (!std::ranges::binary_search(names, file) || !fs::is_regular_file(folder / file) || !files.insert(file).second)
      continue;
    // "from .module import name" and "from . import module".
    std::istringstream words(read_file(folder / file));
    words.exceptions(std::ios::badbit);
    for (std::string previous, word; words >> word; previous = word) {
      if (previous != "from" || !word.starts_with('.')) continue;
      if (word != ".") {
        modules.push_back(word.substr(1));
      } else if (words >> word) {
        while (words >> word && modules.emplace_back(word).ends_with(',')) {
        }
      }
    }
  }
  return files;
}

}  // namespace

std::vector<std::string> copy_companions(const fs::path& source, const fs::path& target) {
  std::vector<std::string> names = names_in(source);
  if (fs::is_directory(source / kTemplateFolder)) {
    for (const std::string& name : names_in(source / kTemplateFolder))
      names.push_back(fs::path(kTemplateFolder) / name);
  }
  std::ranges::sort(names);
  const std::set<std::string> code = remote_code(source, names);
  std::vector<std::string> left;
  for (const std::string& name : names) {
    const fs::path path = source / name;
    const std::string file = path.filename();
    if (file.starts_with('.') || name == "config.json" || holds_weights(name) || !fs::is_regular_file(path)) continue;
    if ((is_companion(file) || code.contains(name)) && is_what_it_is_called(path)) {
      fs::create_directories((target / name).parent_path());
      fs::copy_file(path, target / name);
    } else {
      left.push_back(name);
    }
  }
  return left;
}

}  // namespace nybble
