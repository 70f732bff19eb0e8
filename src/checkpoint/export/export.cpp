#include "checkpoint/export/export.h"

#include <algorithm>

#include "base/atomic_folder.h"
#include "base/error.h"
#include "base/json_value.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "base/thread_pool.h"
#include "checkpoint/dialects/names.h"
#include "checkpoint/export/companions.h"
#include "checkpoint/export/safetensors_writer.h"
#include "checkpoint/export/stacks.h"
#include "checkpoint/stored_kv_scales.h"
#include "formats/bit_strings.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

void write_json(const fs::path& path, const Json& document) {
  AtomicFile file(path);
  file.write(document.dump(2) + "\n");
  file.commit();
}

// JSON has no Infinity or NaN, and the library would write null for them. This is transformers' spelling.
void tag_special_floats(Json& value) {
  if (value.is_structured()) {
    for (Json& inner : value) tag_special_floats(inner);
  } else if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    const auto number = value.get<double>();
    value = {{"__float__", std::isnan(number) ? "NaN" : (number > 0 ? "Infinity" : "-Infinity")}};
  }
}

void note_files_left_behind(std::vector<std::string> names) {
  constexpr size_t kShown = 5;
  const size_t count = names.size();
  if (count == 0) return;
  names.resize(std::min(count, kShown));
  notice("not copied, since they are not known to be a model's files: {}{}", join(names),
         count > kShown ? fmt::format(" and {} more", count - kShown) : "");
}

std::string module_of(const Tensor& tensor) { return tensor.name.substr(0, tensor.name.rfind('.')); }

// What other engines must be told to leave alone: the head, routers, towers and any drafter.
std::vector<std::string> float_modules(const std::vector<std::vector<Tensor>>& shards, const QuantizedModules& modules,
                                       const Additions& additions) {
  std::set<std::string> names;
  if (additions.tied_head.empty() &&
      std::ranges::none_of(modules, [](const auto& entry) { return entry.first.ends_with("lm_head"); }))
    names.insert("lm_head");
  for (const std::vector<Tensor>& shard : shards) {
    for (const Tensor& tensor : shard) {
      const std::string module = module_of(tensor);
      if (tensor.shape.size() == 2 && tensor.name.ends_with(".weight") && !modules.contains(module) &&
          !is_embedding_table(module))
        names.insert(module);
    }
  }
  return {names.begin(), names.end()};
}

class Exporter {
 public:
  Exporter(QuantizedModules& modules, const Additions& additions, int threads, uint64_t source_bytes,
           const std::atomic<bool>& interrupted)
      : modules_(modules),
        additions_(additions),
        pool_(threads),
        panels_(pool_.size()),
        source_bytes_(source_bytes),
        interrupted_(interrupted) {}

  void write_shard(const std::vector<Tensor>& stored, const std::vector<ExportedTensor>& constants,
                   const fs::path& path) {
    std::vector<Tensor> headers;
    headers.reserve(constants.size() + stored.size());
    for (const ExportedTensor& constant : constants) headers.push_back(constant.header);
    std::map<std::string, std::vector<ExportedTensor>> replaced;
    for (const Tensor& tensor : stored) {
      if (!tensor.name.ends_with(".weight") || !modules_.contains(module_of(tensor))) {
        headers.push_back(tensor);
        continue;
      }
      for (const ExportedTensor& part : replaced[tensor.name] = spell_module(modules_, additions_, module_of(tensor)))
        headers.push_back(part.header);
    }
    for (const Tensor& header : headers) weight_map_[header.name] = path.filename().string();
    SafetensorsWriter writer(path, headers);
    for (const ExportedTensor& constant : constants) writer.write(constant.header.name, 0, constant.constant);
    for (const Tensor& tensor : stored) {
      replaced.contains(tensor.name) ? quantize(tensor, replaced[tensor.name], writer) : copy(tensor, writer);
      progress_.update(done_bytes_ += tensor.bytes.size(), source_bytes_);
    }
    writer.commit();
    written_bytes_ += writer.data_bytes();
  }

  uint64_t written_bytes() const { return written_bytes_; }
  Json index() const { return {{"metadata", {{"total_size", written_bytes_}}}, {"weight_map", Json(weight_map_)}}; }

 private:
  void stop_if_interrupted() const {
    if (interrupted_) fail("interrupted; nothing was written");
  }

  void copy(const Tensor& tensor, const SafetensorsWriter& writer) const {
    if (const auto values = additions_.norms.find(tensor.name); values != additions_.norms.end()) {
      const Element type = tensor.wide_float().value();
      std::vector<uint8_t> bytes(tensor.bytes.size());
      put_fields(bytes.data(), type, std::ssize(values->second),
                 [&](int i) { return encode(type, values->second[i]); });
      return writer.write(tensor.name, 0, bytes);
    }
    constexpr size_t kPieceBytes = 8 << 20;
    for (size_t offset = 0; offset < tensor.bytes.size(); offset += kPieceBytes) {
      stop_if_interrupted();
      const auto piece = tensor.bytes.subspan(offset, std::min(kPieceBytes, tensor.bytes.size() - offset));
      tensor.fetch(piece);
      writer.write(tensor.name, offset, piece);
      MappedFile::evict(piece);
    }
  }

  void quantize(const Tensor& tensor, const std::vector<ExportedTensor>& parts, const SafetensorsWriter& writer) {
    const WeightSource& source = *modules_.at(module_of(tensor)).source;
    for (const ExportedTensor& part : parts) writer.write(part.header.name, 0, part.constant);
    pool_.run(ceil_div(source.rows(), kExportedRows), [&](int index, int worker) {
      stop_if_interrupted();
      WeightPanel& panel = panels_[worker];
      source.read_rows({index * kExportedRows, std::min(source.rows(), (index + 1) * kExportedRows)}, panel);
      if (std::ranges::any_of(panel.scales, [](float scale) { return std::isnan(scale); }))
        fail("tensor {} is not finite", tensor.name);
      for (const ExportedTensor& part : parts) {
        if (part.from_panel) writer.write(part.header.name, index * part.bytes_a_panel, part.from_panel(panel));
      }
    });
    // This releases its pages of the source file.
    modules_.at(module_of(tensor)).source.reset();
  }

  QuantizedModules& modules_;
  const Additions& additions_;
  ThreadPool pool_;
  std::vector<WeightPanel> panels_;
  ProgressBar progress_{"Quantizing"};
  uint64_t source_bytes_;
  uint64_t done_bytes_ = 0;
  uint64_t written_bytes_ = 0;
  const std::atomic<bool>& interrupted_;
  std::map<std::string, std::string> weight_map_;
};

}  // namespace

ExportSize export_checkpoint(const fs::path& source, const Setting& config, QuantizedModules modules,
                             const Additions& additions, const fs::path& target, int threads,
                             const std::atomic<bool>& interrupted) {
  std::vector<std::vector<Tensor>> shards;
  uint64_t source_bytes = 0;
  uint64_t weights = 0;
  for (const fs::path& file : TensorStore::shards_of(source)) {
    for (const Tensor& tensor : shards.emplace_back(read_safetensors(file))) {
      source_bytes += tensor.bytes.size();
      if (const std::optional<Element> type = tensor.wide_float())
        weights += 8 * tensor.bytes.size() / bit_width(*type);
    }
    if (!additions.kv_scales.empty())
      std::erase_if(shards.back(), [](const Tensor& tensor) { return is_kv_scale(tensor.name); });
    split_stacks(shards.back(), modules, additions);
  }
  const std::vector<std::string> left_as_floats = float_modules(shards, modules, additions);
  AtomicFolder folder(target);
  std::vector<std::string> left_behind = copy_companions(source, folder.path());
  Exporter exporter(modules, additions, threads, source_bytes, interrupted);
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string suffix = shards.size() == 1 ? "" : fmt::format("-{:05}-of-{:05}", i + 1, shards.size());
    exporter.write_shard(shards[i], i == 0 ? spell_kv_scales(additions) : std::vector<ExportedTensor>{},
                         folder.path() / fmt::format("model{}.safetensors", suffix));
  }
  if (shards.size() > 1) write_json(folder.path() / "model.safetensors.index.json", exporter.index());
  // Last, so that what a killed run leaves behind is no checkpoint.
  Json changed = config.json();
  changed["quantization_config"] = spell_config(modules, additions, left_as_floats);
  tag_special_floats(changed);
  write_json(folder.path() / "config.json", changed);
  folder.commit("config.json");
  note_files_left_behind(std::move(left_behind));
  return {exporter.written_bytes(), weights};
}

}  // namespace nybble
