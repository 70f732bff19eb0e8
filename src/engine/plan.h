#pragma once

// Plans a model for a platform: opens the checkpoint, builds and compiles the family's program, selects kernels and
// sizes the memory. An Engine is made from the Plan, and `explain` prints it.

#include <filesystem>
#include <memory>
#include <optional>

#include "checkpoint/checkpoint.h"
#include "compile/memory_plan.h"
#include "compile/model.h"
#include "compile/select.h"
#include "engine/encoder_plan.h"
#include "engine/pacing.h"
#include "engine/speculation/options.h"
#include "ops/tile_table.h"

namespace nybble {

struct RankOptions {
  int count = 1;
  int on_host = 1;  // fewer where mpirun spreads them over machines
  bool whole_experts = false;
  bool owns_process = false;  // this is the program and not a library
  bool under_mpirun = false;
  bool leader_alone = false;  // it runs without the other ranks and all-reduces, to be timed
};

// Flags and environment variables, read once.
struct EngineOptions {
  CheckpointOptions checkpoint;
  KernelOverrides kernels;
  TileTable tiles;
  Arithmetic arithmetic;
  bool asked_for_half = false;
  int threads = 1;  // of each rank
  std::optional<int> max_model_len;
  std::optional<int> max_num_batched_tokens;
  int max_num_seqs = 1;
  double gpu_memory_utilization = 0.9;
  std::optional<uint64_t> kv_cache_bytes;      // the most that KV may take
  std::optional<uint64_t> cpu_kv_cache_bytes;  // the same, but only on a CPU
  std::optional<int> kv_cache_tokens;
  bool prefix_caching = false;
  bool allows_long_context = false;  // past the model's own
  RankOptions ranks;
  uint64_t offload_bytes = 0;  // of experts that each rank keeps on the host
  SpeculationOptions speculation;
  MediaOptions media;
  LoraOptions lora;
  // Set by callers that know their work: the longest sequence that will run, and whether it is scored.
  std::optional<int> longest_sequence;
  bool scores = false;
  bool weights_to_come = false;  // dummy weights stand in for those of a download
};

// Everything that is decided before a weight is read. Of several ranks it is the leader's, whose shard is the largest.
struct Plan {
  std::filesystem::path folder;
  EngineOptions options;
  Platform platform;
  BackendOptions backend;
  std::unique_ptr<Model> model;  // with a kernel selected for every slot
  std::vector<EncoderPlan> encoders;
  std::optional<Pooling> pooling;  // if so, the model generates nothing
  MemoryPlan memory;
  Pacing pacing;
  std::vector<std::string> notices;
  bool context_is_required = false;  // if not, it may shrink to what memory allows
  bool converts_half = false;        // fp16 was stored or asked for, and the device computes in bf16
  bool prefix_caching = false;
  std::optional<std::string> shortage;  // why it does not fit, and what would

  bool fits() const { return memory.longest_context >= backend.limits.context; }
  // Whether a request gets the same bits under any load.
  bool is_batch_invariant() const { return platform.device == Device::kCpu || backend.arithmetic.batch_invariant; }
};

void choose_tiles(Model& model, const Platform& platform, const EngineOptions& options);

// "KERNEL: REASON; ..."
std::string describe_refusals(const Selection& selection);

// A rank's layers, with their kernels selected.
struct Description {
  std::unique_ptr<Model> model;
  std::vector<std::string> notices;
  Element dtype = Element::kBF16;
  std::vector<EncoderPlan> encoders;
  std::optional<Pooling> pooling;
};
Description describe_rank(const std::filesystem::path& folder, const Platform& platform, const EngineOptions& options,
                          int rank);

// Logs the plan's notices, and explains any shortage.
Plan make_plan(const std::filesystem::path& folder, const Platform& platform, EngineOptions options);
// Fails if the configs alone show that make_plan() would fail, or would find a shortage. Logs nothing.
void check_plan_without_weights(const std::filesystem::path& folder, const Platform& platform, EngineOptions options);
// make_plan() without its logging or its explanation of a shortage. The kernel overrides must be resolved.
Plan draft_plan(const std::filesystem::path& folder, const Platform& platform, const EngineOptions& options);

}  // namespace nybble
