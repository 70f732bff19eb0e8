#include "checkpoint/hub/hub.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/downloader.h"
#include "checkpoint/pooling.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;
using hub::RemoteFile;
using hub::Snapshot;
using State = Snapshot::State;

constexpr const char* kConfig = "config.json";
constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

constexpr size_t kShardsAtOnce = 4;

// In the order of download. What a model cannot do without comes last, so that it vouches for the files before it.
constexpr std::array kConfigFiles = {"quant_config.json", "quantize_config.json", "hf_quant_config.json", kConfig};
constexpr std::array kTextFiles = {"chat_template.jinja", "chat_template.json",     "special_tokens_map.json",
                                   "added_tokens.json",   "generation_config.json", "tokenizer_config.json",
                                   "tiktoken.model",      "tokenizer.json"};
// A model answers text without these, so a cache that lacks them still serves where the hub cannot be reached.
constexpr std::array kProcessorFiles = {"preprocessor_config.json", "processor_config.json"};
// Of sentence-transformers. It leads to more files. A cache that has no word of it serves as it is.
constexpr const char* kModules = "modules.json";
// Mistral's own tokenizer is large, and is read only where the others are absent.
constexpr const char* kTekken = "tekken.json";
constexpr std::array kTokenizers = {"tiktoken.model", "tokenizer.json"};

std::vector<std::string> small_files(Fetch fetch) {
  std::vector<std::string> names(kConfigFiles.begin(), kConfigFiles.end());
  if (fetch != Fetch::kConfig) names.insert(names.end(), kTextFiles.begin(), kTextFiles.end());
  return names;
}

// Whether the text is up to `max_parts` plain names joined by slashes, and so stays below the folder it is put in.
bool is_plain_path(std::string_view text, int max_parts) {
  const std::string framed = fmt::format("/{}/", text);
  const auto plain = [](unsigned char c) { return std::isalnum(c) || c == '-' || c == '_' || c == '.' || c == '/'; };
  return text.size() <= 200 && std::ranges::all_of(text, plain) && std::ranges::count(text, '/') < max_parts &&
         framed.find("/.") == std::string::npos && framed.find("//") == std::string::npos;
}

std::set<std::string> shard_names(const Snapshot& snapshot) {
  const Setting map = Setting::load(snapshot.folder() / kIndex)["weight_map"];
  std::set<std::string> names;
  for (const auto& [tensor, file] : map.entries()) {
    const auto [name, is_new] = names.insert(file.as<std::string>());
    if (is_new && !(is_plain_path(*name, 1) && name->ends_with(".safetensors"))) {
      file.reject("does not name a safetensors file beside the index");
    }
  }
  if (names.empty()) map.reject("names no files");
  return names;
}

// A file of the weights that is not cached, or "".
std::string missing_weights(const Snapshot& snapshot) {
  if (snapshot.state(kWeights) == State::kCached) return "";
  if (snapshot.state(kIndex) != State::kCached) return kWeights;
  for (const std::string& name : shard_names(snapshot)) {
    if (snapshot.state(name) != State::kCached) return name;
  }
  return "";
}

// A file that is certainly needed and is not cached, or "".
std::string missing_file(const Snapshot& snapshot, Fetch fetch) {
  if (snapshot.state(kConfig) != State::kCached) return kConfig;
  for (const std::string& name : small_files(fetch)) {
    const State state = snapshot.state(name);
    const bool essential = name == "tokenizer.json" && snapshot.state("tiktoken.model") != State::kCached;
    if (state == State::kNotDownloaded || (state == State::kUnknown && essential)) return name;
  }
  return fetch == Fetch::kEverything ? missing_weights(snapshot) : "";
}

bool has_towers(const Snapshot& snapshot) {
  return read_file(snapshot.folder() / kConfig).find("\"vision_config\"") != std::string::npos;
}

bool is_complete(const Snapshot& snapshot, Fetch fetch) {
  if (!missing_file(snapshot, fetch).empty()) return false;
  const auto known = [&](const std::string& name) { return snapshot.state(name) != State::kUnknown; };
  const auto lacks = [&](const std::string& name) { return snapshot.state(name) == State::kNotInRepository; };
  const bool needs_tekken = fetch != Fetch::kConfig && std::ranges::all_of(kTokenizers, lacks);
  if (needs_tekken && !lacks(kTekken) && snapshot.state(kTekken) != State::kCached) return false;
  const auto is_settled = [&](const std::string& name) {
    return lacks(name) || snapshot.state(name) == State::kCached;
  };
  if (!std::ranges::all_of(kProcessorFiles, is_settled) && has_towers(snapshot)) return false;
  if (known(kModules) && !lacks(kModules) &&
      (!is_settled(kModules) || !std::ranges::all_of(pooling_files(snapshot.folder()), is_settled)))
    return false;
  if (std::ranges::all_of(small_files(fetch), known)) return true;

  // transformers leaves no word on files that it never asks for. A model that it loaded whole has none that matter.
  return known("generation_config.json") && known("tokenizer_config.json") &&
         missing_file(snapshot, Fetch::kEverything).empty() &&
         (known("chat_template.jinja") ||
          Setting::load_if_present(snapshot.folder() / "tokenizer_config.json")["chat_template"]);
}

void store_all(const std::vector<RemoteFile>& files, const std::string& id, const Snapshot& snapshot,
               hub::Downloader& downloader, size_t at_once = 1) {
  uint64_t total = 0;
  uint64_t to_download = 0;
  for (const RemoteFile& file : files) {
    total += file.size;
    to_download += snapshot.bytes_to_download(file);
  }
  fs::create_directories(snapshot.folder());
  if (const uint64_t room = fs::space(snapshot.folder()).available; room > 0 && room < to_download) {
    fail("{} needs {}, but only {} is free in {}; HF_HOME moves the cache", id, format_bytes(to_download),
         format_bytes(room), snapshot.folder().parent_path().parent_path().string());
  }

  ProgressBar bar("downloading " + id, to_download < 1'000'000 ? 5 : 0);
  std::vector<std::atomic<uint64_t>> done(files.size());
  const auto store = [&](size_t index) {
    snapshot.store(files[index], downloader, [&](uint64_t bytes) { done[index] = bytes; });
  };
  const auto show = [&] { bar.update(std::accumulate(done.begin(), done.end(), uint64_t{0}), total); };
  downloader.for_each_file(files.size(), at_once, store, show);
  show();
}

std::string shell_word(const std::string& text) {
  std::string word = "'";
  for (const char byte : text) word += byte == '\'' ? "'\\''" : std::string(1, byte);
  return word + "'";
}

// The largest go first: the connections then stay busy to the end, and a refusal comes before the others' bytes.
void store_weights(std::vector<RemoteFile> files, const std::string& id, const Snapshot& snapshot,
                   hub::Downloader& downloader, const HubOptions& options) {
  std::ranges::stable_sort(files, std::greater(), &RemoteFile::size);
  try {
    store_all(files, id, snapshot, downloader, kShardsAtOnce);
  } catch (const hub::NeedsXet& refusal) {
    std::vector<std::string> names;
    for (const RemoteFile& file : files) {
      if (file.size > options.xet_bytes) names.push_back(file.name);
    }
    fail(
        "{} has files above {:g} GB, which the hub may serve only through Xet ({}); fetch them with huggingface_hub's "
        "program, and start again: hf download {} {} --revision {} --cache-dir {}",
        id, static_cast<double>(options.xet_bytes) / 1e9, refusal.what(), id, join(names, " "), files.front().commit,
        shell_word(options.cache.string()));
  }
}

void check_before_weights(const DownloadCheck& check, const fs::path& folder) {
  try {
    if (check) check(folder);
  } catch (const Error& error) {
    fail("{} (found before the weights were downloaded)", error.what());
  }
}

fs::path download(const std::string& id, Fetch fetch, const HubOptions& options, const DownloadCheck& check) {
  hub::Downloader downloader(id, options);
  // Every later request names this commit, so that a push in between cannot mix two versions.
  const std::optional<RemoteFile> config = downloader.find(options.revision, kConfig);
  if (!config) fail("{} is neither a directory nor a model with a config.json at {}", id, options.endpoint);
  const Snapshot snapshot(options.cache, id, config->commit);

  std::vector<RemoteFile> files;
  std::vector<std::string> absent;
  const auto want = [&](const std::string& name) {
    if (snapshot.state(name) == State::kCached) return true;
    if (snapshot.state(name) == State::kNotInRepository) return false;
    const std::optional<RemoteFile> file = name == kConfig ? config : downloader.find(config->commit, name);
    file ? files.push_back(*file) : absent.push_back(name);
    return file.has_value();
  };
  if (want(kModules)) {
    store_all(std::exchange(files, {}), id, snapshot, downloader);
    for (const std::string& name : pooling_files(snapshot.folder())) {
      if (is_plain_path(name, 2)) want(name);
    }
  }
  std::ranges::for_each(kProcessorFiles, want);
  bool has_tokenizer = false;
  for (const std::string& name : small_files(fetch))
    has_tokenizer |= want(name) && std::ranges::count(kTokenizers, name) > 0;
  if (fetch != Fetch::kConfig && !has_tokenizer) want(kTekken);
  if (fetch == Fetch::kEverything) {
    std::vector<RemoteFile> small = std::exchange(files, {});
    // A single file goes before an index, as in transformers: some exporters leave their source's index behind.
    const bool is_sharded = !want(kWeights);
    if (is_sharded && !want(kIndex))
      fail("{} has neither {} nor {}; only safetensors weights can be read", id, kWeights, kIndex);
    if (is_sharded) std::ranges::move(std::exchange(files, {}), std::back_inserter(small));
    store_all(small, id, snapshot, downloader);
    for (const std::string& name : is_sharded ? shard_names(snapshot) : std::set<std::string>{}) {
      if (!want(name)) fail("{} lacks {}, which its index names", id, name);
    }
    if (!files.empty()) check_before_weights(check, snapshot.folder());
    store_weights(files, id, snapshot, downloader, options);
  } else {
    store_all(files, id, snapshot, downloader);
  }
  for (const std::string& name : absent) snapshot.record_absent(name);
  snapshot.record_revision(options.revision);
  return snapshot.folder();
}

fs::path resolve_hub_id(const std::string& id, Fetch fetch, const HubOptions& options, const DownloadCheck& check) {
  const std::optional<Snapshot> cached = Snapshot::of_revision(options.cache, id, options.revision);
  if (cached && is_complete(*cached, fetch)) return cached->folder();

  const std::string missing = cached ? missing_file(*cached, fetch) : "a complete copy";
  if (options.offline) {
    if (missing.empty()) return cached->folder();
    fail("{} is not a directory, the cache in {} lacks {}, and HF_HUB_OFFLINE forbids a download", id,
         options.cache.string(), missing);
  }
  try {
    HubOptions own = options;
    if (missing.empty()) own.retries = 0;
    return download(id, fetch, own, check);
  } catch (const std::runtime_error& error) {
    if (!missing.empty()) throw;
    warning("using the cached files, which may lack optional ones: {}", error.what());
    return cached->folder();
  }
}

fs::path resolve_adapter_id(const std::string& id, const HubOptions& options) {
  constexpr std::array kFiles = {"adapter_model.safetensors", "adapter_config.json"};
  const std::optional<Snapshot> cached = Snapshot::of_revision(options.cache, id, options.revision);
  if (cached && std::ranges::all_of(kFiles, [&](const char* name) { return cached->state(name) == State::kCached; }))
    return cached->folder();
  if (options.offline) fail("{} is neither a directory nor cached, and HF_HUB_OFFLINE forbids a download", id);
  hub::Downloader downloader(id, options);
  std::vector<RemoteFile> files;
  for (const char* name : kFiles) {
    const std::optional<RemoteFile> file =
        downloader.find(files.empty() ? options.revision : files.front().commit, name);
    if (!file) fail("{} is neither a directory nor an adapter with an {} at {}", id, name, options.endpoint);
    files.push_back(*file);
  }
  const Snapshot snapshot(options.cache, id, files.front().commit);
  store_all(files, id, snapshot, downloader);
  snapshot.record_revision(options.revision);
  return snapshot.folder();
}

// `from_hub` is called if the name is a hub id.
fs::path resolve_name(const std::string& name, const char* config, const HubOptions& options,
                      FunctionRef<fs::path()> from_hub) {
  std::error_code error;
  const fs::file_status status = fs::status(name, error);
  // Without a last slash: libstdc++ 12 frees twice if it runs out of memory while it appends to such a path.
  if (fs::is_directory(status)) return name.substr(0, std::max<size_t>(1, name.find_last_not_of('/') + 1));
  if (fs::exists(status)) fail("{} is not a directory: name the folder that holds {}", name, config);
  if (!is_plain_path(name, 2) || name.find("--") != std::string::npos) {
    fail("'{}' is not a directory ({}), nor a hub id such as owner/name", name, error.message());
  }
  if (!is_plain_path(options.revision, 8)) fail("'{}' is not a branch, tag or commit", options.revision);
  try {
    return from_hub();
  } catch (const fs::filesystem_error& problem) {
    fail("cannot write to the cache at {}: {}", problem.path1().string(), problem.code().message());
  }
}

}  // namespace

fs::path resolve_model(const std::string& directory_or_hub_id, Fetch fetch, const HubOptions& options,
                       const DownloadCheck& check) {
  return resolve_name(directory_or_hub_id, kConfig, options,
                      [&] { return resolve_hub_id(directory_or_hub_id, fetch, options, check); });
}

fs::path resolve_adapter(const std::string& directory_or_hub_id, const HubOptions& options) {
  return resolve_name(directory_or_hub_id, "adapter_config.json", options,
                      [&] { return resolve_adapter_id(directory_or_hub_id, options); });
}

}  // namespace nybble
