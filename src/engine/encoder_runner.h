#pragma once

// One loaded encoder, which works through an input a layer at a time. The EncoderCache drives it, and so does `verify`.

#include "engine/encoder_plan.h"
#include "engine/kernel_loader.h"

namespace nybble {

class EncoderRunner {
 public:
  EncoderRunner(EncoderPlan plan, const Platform& platform, const KernelLoader& loader = {});

  Modality modality() const { return layout_.processor->modality; }

  // Drops any input that is unfinished.
  void start(std::shared_ptr<const EncoderInput> input);
  // Runs the next layer. After the last it returns the outputs, and before that null.
  std::shared_ptr<const Embeddings> advance();

 private:
  void fill(Step& step, const std::vector<int>& spans) const;
  std::shared_ptr<const Embeddings> collect();

  EncoderLayout layout_;
  StepLimits limits_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Model> model_;
  std::vector<Range> layers_;  // their calls
  std::shared_ptr<const EncoderInput> input_;
  size_t next_layer_ = 0;
  bool has_unfinished_step_ = false;
  Step whole_;
  Step in_windows_;
  std::vector<float> staged_;
};

}  // namespace nybble
