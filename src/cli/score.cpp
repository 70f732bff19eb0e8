#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/files.h"
#include "base/json_value.h"
#include "cli/commands.h"
#include "engine/engine.h"
#include "tools/verify/stored_logits.h"

namespace nybble::cli {
namespace {

std::vector<int32_t> read_ids(const std::string& path) {
  const Setting list = Setting::load(path);
  const std::vector<Setting> items = list.items();
  if (!list.is_array() || items.size() != list.json().size()) list.reject("must be a list of token ids");
  std::vector<int32_t> ids;
  ids.reserve(items.size());
  for (const Setting& id : items) ids.push_back(id.as<int>());
  return ids;
}

std::string npy_header(size_t rows, int columns) {
  constexpr size_t kLength = 118;  // with the 10 bytes before it, the data starts on a multiple of 64
  const std::string fields =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}", rows, columns);
  return std::string("\x93NUMPY\x01\x00", 8) + char{kLength} + '\0' + fmt::format("{:<{}}\n", fields, kLength - 1);
}

}  // namespace

void score(const ModelOptions& model, const ScoreOptions& options) {
  EngineOptions engine_options = model.resolved();
  const Platform platform = model.platform();
  const bool has_ids = !options.ids_file.empty();
  const std::string text = has_ids ? "" : read_text_file(options.text_file);
  std::vector<int32_t> ids = has_ids ? read_ids(options.ids_file) : std::vector<int32_t>{};
  std::optional<AtomicFile> logits_file;
  if (!options.logits_file.empty()) logits_file.emplace(options.logits_file);

  engine_options.scores = true;
  engine_options.speculation = {};
  const auto count_tokens = [&](const std::filesystem::path& folder) {
    if (!has_ids) ids = Tokenizer::load(folder).encode(text, true);
    if (ids.empty()) fail("{} holds no tokens", has_ids ? options.ids_file : options.text_file);
    engine_options.longest_sequence = static_cast<int>(ids.size());
  };
  const std::filesystem::path folder =
      model.fetch_to_run(has_ids ? Fetch::kConfig : Fetch::kText, platform, engine_options, count_tokens);
  if (!engine_options.longest_sequence) count_tokens(folder);
  Engine engine(make_plan(folder, platform, engine_options));

  if (logits_file) logits_file->write(npy_header(ids.size(), engine.vocabulary()));
  double surprise = 0;
  engine.add({.prompt = ids, .score = [&](int position, std::span<const float> logits) {
                if (position + 1 < std::ssize(ids)) surprise += log_partition(logits) - logits[ids[position + 1]];
                if (logits_file) logits_file->write(logits.data(), logits.size_bytes());
              }});
  while (engine.busy()) {
    for (const Output& output : engine.step()) {
      if (output.finish == Finish::kError) throw Error(output.error);
    }
  }
  if (logits_file) logits_file->commit();

  // One token predicts nothing; the NaN prints as null.
  const double perplexity = std::exp(surprise / static_cast<double>(ids.size() - 1));
  if (options.json) return print(Json{{"tokens", ids.size()}, {"perplexity", perplexity}}.dump() + "\n");
  print(ids.size() == 1 ? "1 token, so no perplexity\n"
                        : fmt::format("{} tokens, perplexity {:.4f}\n", ids.size(), perplexity));
}

}  // namespace nybble::cli
