#pragma once

// Decodes a sound file with libsndfile, and resamples it with libsoxr, as librosa does. The sound processor calls it.

#include "media/image.h"

namespace nybble {

// WAV, FLAC, MP3 or Ogg, as the mean of its channels at `rate` samples a second. One that is longer than `max_seconds`
// is refused by its header, or else as soon as that shows.
std::vector<float> decode_sound(std::string_view file, int rate, int max_seconds, MemoryCheck check_memory);

}  // namespace nybble
