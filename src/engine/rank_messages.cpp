#include "engine/rank_messages.h"

#include <cstring>

#include "base/error.h"

namespace nybble {
namespace {

// All ranks are one program, so values travel as their bytes.
template <typename T>
concept Plain = std::is_trivially_copyable_v<T>;

struct Writer {
  void operator()(const auto&... values) { (put(values), ...); }

  template <typename T>
  void put(const T& value) {
    if constexpr (Plain<T>) {
      message.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
      put(value.native());
    } else if constexpr (Plain<typename T::value_type>) {
      put(value.size());
      message.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof value[0]);
    } else {
      put(value.size());
      for (const auto& item : value) put(item);
    }
  }

  std::string& message;
};

struct Reader {
  void operator()(auto&... values) { (get(values), ...); }

  template <typename T>
  void get(T& value) {
    if constexpr (Plain<T>) {
      take(&value, sizeof value);
    } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
      value = next<std::string>();
    } else {
      value.resize(next<size_t>());
      if constexpr (Plain<typename T::value_type>) {
        take(value.data(), value.size() * sizeof value[0]);
      } else {
        for (auto& item : value) get(item);
      }
    }
  }

  template <typename T>
  T next() {
    T value{};
    get(value);
    return value;
  }

  void take(void* to, size_t bytes) {
    if (bytes > rest.size()) fail("a message from rank 0 is cut short; are all ranks the same build?");
    rest.remove_prefix(rest.copy(static_cast<char*>(to), bytes));
  }

  std::string_view rest;
};

void transfer_plan(auto&& visit, auto& plan) {
  auto& [name, device, simd, capability, memory, devices, index, driver, extensions, largest_buffer, fp8_mma_test,
         scaled_mma_test] = plan.platform;
  visit(plan.folder, name, device, simd, capability, devices, index, driver, extensions, largest_buffer, fp8_mma_test,
        scaled_mma_test);
  visit(plan.backend, plan.memory.kv_kinds, plan.memory.spare_pages, plan.memory.state_slots);
  // Bindings, so that a new field is not forgotten.
  auto& [quantization, activations, overrides, rotation, threads, dummy, fp8_kv, pooling] = plan.options.checkpoint;
  visit(quantization, activations, overrides, rotation, threads, dummy, fp8_kv, pooling.runner, pooling.convert,
        pooling.config);
  auto& [linear, moe, attention, disabled] = plan.options.kernels;
  visit(linear, moe, attention, disabled);
  auto& [method, drafts, shortest, longest, folder, draft_quantization, dummy_draft] = plan.options.speculation;
  visit(method, drafts, folder, draft_quantization, dummy_draft);
  auto& [is_wanted, text_only, images, sounds, kwargs, cache_tokens, shards, max_tokens, lacks_memory] =
      plan.options.media;
  visit(is_wanted, text_only, images, sounds, kwargs, shards, max_tokens, lacks_memory, plan.options.max_model_len);
  auto& [slots, rank, modules] = plan.options.lora;
  visit(slots, rank, modules);
  visit(plan.options.arithmetic, plan.options.threads, plan.options.ranks, plan.options.offload_bytes);
}

void transfer_step(auto&& visit, auto& step) {
  auto& [pass, tokens, sequences, pages, output_rows, sampling, seen, masks, checks, loaded_slots, stored_slots,
         adapters, media, rope_positions] = step;
  visit(pass, tokens, sequences, pages, output_rows, sampling, seen, masks, checks, loaded_slots, stored_slots,
        adapters, rope_positions);
}

// The rest of it concerns only the language model.
void transfer_input(auto&& visit, auto& input) {
  visit(input.modality, input.rows, input.tokens, input.pixels, input.features, input.places, input.positions,
        input.spans, input.windows, input.order);
}

}  // namespace

std::string write_plan(const Plan& plan) {
  std::string message;
  Writer write{message};
  write(std::string(NYBBLE_VERSION), plan.options.tiles.file().value_or(""));
  transfer_plan(write, plan);
  return message;
}

Plan read_plan(const std::string& message) {
  Reader read{message};
  if (const auto version = read.next<std::string>(); version != NYBBLE_VERSION)
    fail("rank 0 is version {}, and this program is {}", version, NYBBLE_VERSION);
  Plan plan;
  if (const auto tiles = read.next<std::filesystem::path>(); !tiles.empty()) plan.options.tiles = TileTable(tiles);
  transfer_plan(read, plan);
  return plan;
}

MessageKind kind_of(const std::string& message) { return Reader{message}.next<MessageKind>(); }

std::string write_encoding(const EncoderInputs& batch) {
  std::string message;
  Writer write{message};
  write(MessageKind::kEncode, batch.size());
  for (const auto& input : batch) transfer_input(write, *input);
  return message;
}

EncoderInputs read_encoding(const std::string& message) {
  Reader read{message};
  read.next<MessageKind>();
  EncoderInputs batch(read.next<size_t>());
  for (auto& entry : batch) {
    auto input = std::make_shared<EncoderInput>();
    transfer_input(read, *input);
    entry = std::move(input);
  }
  return batch;
}

std::string write_adapter(int slot, const Adapter& adapter) {
  std::string message;
  Writer write{message};
  write(MessageKind::kAdapter, slot, adapter.modules.size());
  for (const auto& [name, own] : adapter.modules) write(name, own.rank, own.a, own.b);
  return message;
}

std::pair<int, Adapter> read_adapter(const std::string& message) {
  Reader read{message};
  read.next<MessageKind>();
  std::pair<int, Adapter> load = {read.next<int>(), {}};
  for (auto count = read.next<size_t>(); count > 0; --count) {
    LoraMatrices& own = load.second.modules[read.next<std::string>()];
    read(own.rank, own.a, own.b);
  }
  return load;
}

void write_step(const Step& step, std::string& message) {
  message.clear();
  Writer write{message};
  write(MessageKind::kStep);
  transfer_step(write, step);
  // Only the step's own rows of each encoder's outputs.
  write(step.media.size());
  for (const auto& [rows, first, embeddings] : step.media) {
    write(rows, embeddings->outputs.size());
    for (size_t output = 0; output < embeddings->outputs.size(); ++output) {
      const std::span<const float> values = embeddings->rows(output, first, rows.size());
      write(values.size());
      message.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
    }
  }
}

void read_step(const std::string& message, Step& step) {
  Reader read{message};
  read.next<MessageKind>();
  transfer_step(read, step);
  step.media.resize(read.next<size_t>());
  for (MediaRows& media : step.media) {
    auto embeddings = std::make_shared<Embeddings>();
    read(media.rows, embeddings->outputs);
    embeddings->tokens = media.rows.size();
    media.embeddings = std::move(embeddings);
  }
}

}  // namespace nybble
