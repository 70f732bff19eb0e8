#pragma once

// A model's encoders on all ranks. Under --mm-encoder-tp-mode weights the ranks work on one input together, and under
// data each takes one of a batch. The EncoderCache calls the leader's team, which tells the others what to do.

#include "engine/encoder_runner.h"
#include "engine/rank_messages.h"

namespace nybble {

class Runner;

class EncoderTeam {
 public:
  // Loads this rank's part. All ranks make theirs right after their Runner, which outlives every call.
  EncoderTeam(std::vector<EncoderPlan> plans, const Platform& platform, const KernelLoader& loader, Runner& model);

  bool takes(Modality modality) const;
  int batch_size() const { return batch_size_; }

  // The leader's. A batch has inputs of one modality. This drops any that is unfinished.
  void start(EncoderInputs batch);
  // Runs the next stage. After the last it returns the outputs of each input, and before that nothing.
  std::vector<Embeddings> advance();

  // A follower's, for each message of the kind kEncode.
  void obey(const std::string& message);

 private:
  EncoderRunner& runner();
  std::vector<Embeddings> run_stage();
  std::vector<Embeddings> gather(Embeddings own);

  Runner& model_;
  RankGroup* ranks_;
  std::vector<EncoderRunner> runners_;
  int batch_size_ = 1;
  EncoderInputs batch_;
  int next_stage_ = 0;
};

}  // namespace nybble
