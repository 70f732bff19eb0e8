#include <csignal>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/export/export.h"
#include "cli/commands.h"
#include "models/families.h"

namespace nybble::cli {
namespace {

std::atomic<bool> interrupted = false;

extern "C" void note_interruption(int /*signal*/) { interrupted = true; }

QuantizedModules block_modules(const Model& model) {
  QuantizedModules modules;
  for (const LinearSlot& slot : model.linears) {
    for (size_t i = 0; slot.role == LinearSlot::Role::kBlock && i < slot.modules.size(); ++i) {
      modules[slot.modules[i]] = {slot.layer.problem.scheme, slot.layer.parts[i].weights};
    }
  }
  return modules;
}

}  // namespace

void quantize(const ModelOptions& model, const QuantizeOptions& options) {
  const EngineOptions engine_options = model.resolved();
  const std::filesystem::path folder = model.fetch(Fetch::kEverything);
  Checkpoint checkpoint(folder, engine_options.checkpoint);
  if (checkpoint.is_quantized()) fail("{} is quantized already; start from a checkpoint of floats", model.model);
  QuantizedModules modules = block_modules(*describe_model(checkpoint));
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, note_interruption);
  const uint64_t bytes = export_checkpoint(folder, checkpoint.config(), std::move(modules), options.output,
                                           engine_options.threads, interrupted);
  print(fmt::format("wrote {} to {}\n", format_bytes(bytes), options.output));
}

}  // namespace nybble::cli
