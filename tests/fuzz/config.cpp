// A config.json. If its "_weights" names one of the small checkpoints, that is loaded with it and takes two steps.

#include "backends/registry/registry.h"
#include "base/json.h"
#include "engine/engine.h"
#include "engine/generation_config.h"
#include "fuzz/target.h"
#include "support/scratch_folder.h"

void nybble::fuzz::run(std::string_view input) {
  namespace fs = std::filesystem;
  const std::string weights = Setting::parse(input, "the input")["_weights"].value_or<std::string>("");
  const test::ScratchFolder folder;
  folder.write("config.json", input);
  bool has_weights = false;
  for (const fs::path& checkpoint : fs::directory_iterator("tests/checkpoints")) {
    if (checkpoint.filename() != weights) continue;
    fs::create_symlink(fs::absolute(checkpoint / "model.safetensors"), folder.path() / "model.safetensors");
    has_weights = true;
  }
  GenerationConfig::load(folder.path());
  const EngineOptions options{.checkpoint = {.dummy = !has_weights}, .longest_sequence = 8};
  Plan plan = make_plan(folder.path(), has_weights ? detect_platform("cpu") : named_platform("h100"), options);
  if (!has_weights) return;
  Engine engine(std::move(plan));
  engine.add({{0, 0, 0}, {.max_tokens = 2}});
  while (engine.busy()) engine.step();
}
