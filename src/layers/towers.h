#pragma once

// The encoders that stand beside a language model, and what they need of it. The engine's plan says which are wanted, a
// family describes them before its Decoder, and that then makes room for their outputs.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "media/processor.h"
#include "ops/program.h"

namespace nybble {

// How to run an encoder, beside its Program.
struct EncoderLayout {
  std::shared_ptr<const Processor> processor;
  View rows;    // fp32, for an EncoderInput's pixels or features
  View places;  // and for its places
  // A row for each token. The first replaces its embedding, and each other is added after one more layer.
  std::vector<View> outputs;
  int rows_a_token = 1;
  std::vector<bool> has_windows;  // by layer
};

struct EncoderProgram {
  Program program;
  EncoderLayout layout;
};

// How M-RoPE deals a head's frequencies to time, line and column.
struct MRope {
  std::vector<int> sections;  // unless the config has its own mrope_section
  bool is_interleaved = false;
};

struct Towers {
  // Absent where that encoder is not wanted.
  std::optional<ProcessorSettings> images;
  std::optional<ProcessorSettings> sounds;
  std::string why_skipped = "nybble does not run it for this family";

  std::vector<EncoderProgram> encoders;
  std::vector<std::string> modules;  // that those have read
  std::optional<MRope> mrope;
  // Which layers of the language model let the tokens of a picture see each other.
  bool opens_full_attention = false;
  bool opens_windows = false;
};

}  // namespace nybble
