#pragma once

// Whisper's log-mel features of a sound, arranged for Qwen2.5-Omni's encoder.
//
// That starts with two convolutions of width 3, the second of stride 2, within chunks of a few seconds. A row here is
// one output of the second, and holds the first's input for each of its three taps: three frames, and a 1 for the bias.
// A tap outside the chunk is all zeros. Both convolutions are then plain GEMMs.

#include "media/processor.h"

namespace nybble {

class SoundProcessor : public Processor {
 public:
  static constexpr int kTaps = 3;

  // `chunk_rows` attend to each other.
  SoundProcessor(MediaMarkup own_markup, int mel_bins, int chunk_rows, const ProcessorSettings& settings);

  std::vector<std::string> keys() const override { return {}; }
  Processed process(std::string_view file, const Setting& overrides, MemoryCheck check_memory) const override;
  std::shared_ptr<const EncoderInput> sample() const override;

  int tap_columns() const { return kTaps * bins_ + 1; }

 private:
  // A row of bins for each frame.
  std::vector<float> log_mel(const std::vector<float>& samples) const;
  Processed arrange(const std::vector<float>& frames) const;

  int bins_;
  int chunk_rows_;
  int rate_;
  int hop_;
  int window_;
  int max_seconds_;
};

}  // namespace nybble
