#pragma once

// The host's side of MLA's expanded form. The attention layer of a latent cache hands it the long chunks of a step.

#include "backends/cuda/attention_launches.h"
#include "backends/cuda/context.h"
#include "ops/expanded_mla.h"

namespace nybble::cuda {

class MlaExpander {
 public:
  MlaExpander(Context& context, int heads, const MlaHead& head);

  // The running step without the tiles of its long chunks, and with its rows up to the end of the last other span.
  DeviceStep absorbed_step() const;
  // `args` are those of the whole step, whose keys are in the cache.
  void attend(const AttentionArgs& args, Linear& expansion, const Matrix& queries, const Matrix& output) const;

 private:
  Context& context_;
  bool interleaved_;
  int slab_keys_;
  // In Context::activations, after a slab's latents, and in bytes.
  size_t expanded_at_;
  size_t carried_at_;
};

}  // namespace nybble::cuda
