#pragma once

// From a file to an encoder's inputs, and to the markup that stands for them in a prompt, as a model's processor in
// transformers does it. A family makes one for each encoder, and serving/ calls it off the engine's thread.

#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "media/encoder_input.h"
#include "media/image.h"

namespace nybble {

// A family's spelling of one picture or sound.
struct MediaMarkup {
  std::string token;        // whose rows the encoder's outputs replace
  std::string placeholder;  // the token that a chat template writes
  std::string framed;       // that with whatever the template writes around it
  std::string expansion;    // what takes the place of the placeholder
};

struct Processed {
  std::vector<std::shared_ptr<const EncoderInput>> inputs;
  std::string expansion;  // with the markup's token once for each input
};

// What a processor is made from.
struct ProcessorSettings {
  Setting stored;     // preprocessor_config.json, or its part of processor_config.json
  Setting overrides;  // --mm-processor-kwargs
  // Pictures of any size are scaled down to about so many tokens, unless the overrides give a size.
  int usual_tokens = 0;
  int max_tokens = 0;  // and to so many, whatever they say
};

// It does not change, so any thread may use it.
class Processor {
 public:
  Processor(Modality own_modality, MediaMarkup own_markup) : modality(own_modality), markup(std::move(own_markup)) {}
  virtual ~Processor() = default;

  // The keys of mm_processor_kwargs that it obeys.
  virtual std::vector<std::string> keys() const = 0;
  // `overrides` are a request's own. Any fault of the file or of those is an Error.
  virtual Processed process(std::string_view file, const Setting& overrides, MemoryCheck check_memory) const = 0;
  // Noise, for `verify`.
  virtual std::shared_ptr<const EncoderInput> sample() const = 0;

  const Modality modality;
  const MediaMarkup markup;
  EncoderLimits limits;
};

// From 1 to `most`.
int read_count(const Setting& setting, int fallback, int most);

}  // namespace nybble
