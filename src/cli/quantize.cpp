#include <csignal>

#include "base/atomic_folder.h"
#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/export/export.h"
#include "cli/commands.h"
#include "models/families.h"

namespace nybble::cli {
namespace {

std::atomic<bool> interrupted = false;

extern "C" void note_interruption(int /*signal*/) { interrupted = true; }

}  // namespace

void quantize(const ModelOptions& model, const QuantizeOptions& options) {
  const EngineOptions engine_options = model.resolved();
  const auto describe = [&](Checkpoint& checkpoint) {
    if (checkpoint.is_quantized()) fail("{} is quantized already; start from a checkpoint of floats", model.model);
    describe_model(checkpoint);
  };
  const std::filesystem::path folder = model.fetch(Fetch::kEverything, [&](const std::filesystem::path& configs) {
    CheckpointOptions without_weights = engine_options.checkpoint;
    without_weights.dummy = true;
    Checkpoint checkpoint(configs, without_weights);
    describe(checkpoint);
    const AtomicFolder can_be_written(options.output);
  });
  Checkpoint checkpoint(folder, engine_options.checkpoint);
  describe(checkpoint);
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, note_interruption);
  const uint64_t bytes = export_checkpoint(folder, checkpoint.config(), checkpoint.take_quantized(), options.output,
                                           engine_options.threads, interrupted);
  print(fmt::format("wrote {} to {}\n", format_bytes(bytes), options.output));
}

}  // namespace nybble::cli
