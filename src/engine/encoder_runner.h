#pragma once

// One rank's part of a loaded encoder, which works through an input a stage at a time. An EncoderTeam drives it, and so
// does `verify`.

#include "engine/encoder_plan.h"
#include "engine/kernel_loader.h"

namespace nybble {

class EncoderRunner {
 public:
  // Where the plan is a shard, all of `ranks` must make theirs at once, and then make the same calls.
  EncoderRunner(EncoderPlan plan, const Platform& platform, const KernelLoader& loader = {},
                RankGroup* ranks = nullptr);

  Modality modality() const { return layout_.processor->modality; }
  bool is_shard() const { return model_->placement.rank.count > 1; }
  int stages() const { return static_cast<int>(stages_.size()); }
  const std::vector<View>& outputs() const { return layout_.outputs; }
  // With room for the outputs of an input.
  Embeddings blank_outputs(const EncoderInput& input) const;

  // Drops any input that is unfinished.
  void start(std::shared_ptr<const EncoderInput> input);
  // Each stage in turn, which is about a layer.
  void run(int stage);
  // After the last.
  Embeddings collect();

 private:
  void fill(Step& step, const std::vector<int>& spans) const;

  EncoderLayout layout_;
  StepLimits limits_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Model> model_;
  std::vector<Model::Stage> stages_;
  std::shared_ptr<const EncoderInput> input_;
  bool has_unfinished_step_ = false;
  Step whole_;
  Step in_windows_;
  std::vector<float> staged_;
};

}  // namespace nybble
