// What a language model does for the rows that its encoders make: it takes their embeddings, and gives them M-RoPE.

#include <fmt/core.h>

#include <algorithm>

#include "layers/decoder.h"
#include "ops/device_ops.h"

namespace nybble {

// A drafter sees the placeholders' own embeddings, which can only cost drafts.
void Decoder::take_media(int layers_done) {
  if (towers_ == nullptr || program_.passes != only(Pass::kMain) || layers_done < media_outputs_) return;
  const auto has_output = [&](const EncoderProgram& one) { return layers_done < std::ssize(one.layout.outputs); };
  if (std::ranges::none_of(towers_->encoders, has_output)) return;
  std::vector<View> scratch;
  if (layers_done > 0) {
    if (!media_term_) media_term_ = program_.add_value("encoder's features", ValueType::kFloat32, residual().size());
    scratch.push_back(*media_term_);
  }
  program_.add(MediaOp(layers_done), std::move(scratch), residual(), "encoder's features");
  media_outputs_ = layers_done + 1;
}

void Decoder::read_mrope(const MRope& mrope) {
  const Setting given = config()["rope_scaling"]["mrope_section"] | config()["rope_parameters"]["mrope_section"];
  std::vector<int> sections = given ? std::vector<int>{} : mrope.sections;
  for (const Setting& section : given.items()) sections.push_back(section.as<int>());
  const int count = static_cast<int>(rope_.rope.frequencies.size());
  if (sections.size() != 3 || std::ranges::min(sections) < 0 || std::ranges::max(sections) > 4096)
    given.reject("must be three counts of frequencies");
  if (!mrope.is_interleaved && sections[0] + sections[1] + sections[2] != count)
    given.reject(fmt::format("must add up to the {} frequencies of a head", count));
  for (int i = 0; i < count; ++i) {
    const int in_turn = i / 3 < sections[i % 3] ? i % 3 : 0;
    const int in_runs = i < sections[0] ? 0 : (i < sections[0] + sections[1] ? 1 : 2);
    rope_.rope.axes.push_back(mrope.is_interleaved ? in_turn : in_runs);
  }
}

}  // namespace nybble
