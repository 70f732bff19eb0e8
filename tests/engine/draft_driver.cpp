// Usage: draft_driver PROMPT_IDS REPLY_LENGTH SERVE_ARGUMENT...
// Decodes greedily, and prints the reply and the logits of the last draft after each step, by the reply's length then.

#include "backends/registry/registry.h"
#include "base/json_value.h"
#include "base/log.h"
#include "engine/engine.h"
#include "options/serve_command.h"

namespace nybble {
namespace {

struct BackendFinder : KernelLoader {
  std::unique_ptr<Linear> linear(Backend& backend, const LinearSlot& slot) const override {
    if (!slot.offloaded) found = &backend;
    return KernelLoader::linear(backend, slot);
  }

  mutable Backend* found = nullptr;
};

void drive(const std::vector<std::string>& words) {
  options::ModelOptions model = options::parse_serve_command({words.begin() + 2, words.end()}, {}).model;
  model.engine.max_num_seqs = 1;
  Plan plan = make_plan(model.model, detect_platform(model.device), model.resolved());
  const int drafts = plan.backend.limits.drafts;
  const int length = std::stoi(words.at(1));
  const BackendFinder backend;
  Engine engine(std::move(plan), backend);
  engine.add(
      {parse_json(words.at(0), "the prompt").get<std::vector<int32_t>>(), {.temperature = 0, .max_tokens = length}});

  const Stack& drafter = engine.model().drafter.value();
  std::vector<int32_t> reply;
  Json rounds = Json::object();
  std::vector<float> logits(drafter.vocabulary);
  while (engine.busy()) {
    for (const Output& output : engine.step()) reply.push_back(output.token.value());
    if (reply.empty() || std::ssize(reply) + drafts >= length) continue;
    backend.found->download(engine.model().matrix_of(drafter.logits), logits);
    rounds[std::to_string(reply.size())] = logits;
  }
  const DraftStats stats = engine.stats().drafts;
  fmt::print(
      "{}\n",
      Json{{"reply", reply}, {"rounds", rounds}, {"drafted", stats.drafted}, {"accepted", stats.accepted()}}.dump());
}

}  // namespace
}  // namespace nybble

int main(int argc, char** argv) {
  try {
    nybble::drive({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception&) {
    nybble::log_failure("the driver", std::current_exception());
    return 1;
  }
}
