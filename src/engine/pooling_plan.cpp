#include "engine/pooling_plan.h"

#include "base/error.h"
#include "text/tokenizer/tokenizer.h"

namespace nybble {

void prepare_pooling(Pooling& pooling, const std::filesystem::path& folder, const EngineOptions& options) {
  if (options.speculation.drafts > 0) fail("a model that pools generates nothing, so it cannot have drafts");
  if (pooling.label_names.empty()) return;
  // Any rows of a random head will do, and there may be no tokenizer.
  if (options.checkpoint.dummy) return pooling.label_tokens.resize(pooling.label_names.size());
  const Tokenizer tokenizer = Tokenizer::load(folder);
  for (const std::string& name : pooling.label_names) {
    const std::optional<int32_t> token = tokenizer.find(name);
    if (!token) fail("classifier_from_token has '{:.40}', which is no token of the model's", name);
    pooling.label_tokens.push_back(*token);
  }
}

}  // namespace nybble
