#include "media/sound.h"

#include <sndfile.h>
#include <soxr.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>
#include <numeric>

#include "base/error.h"
#include "base/interruption.h"

namespace nybble {
namespace {

constexpr int kMinRate = 1000;
constexpr int kMaxRate = 384000;
constexpr int kMaxChannels = 16;

// libsndfile reads dozens of old formats too, which need not be exposed to clients.
bool is_known_sound(std::string_view file) {
  if (file.size() < 12) return false;
  const bool is_mp3_frame = file[0] == '\xFF' && (file[1] & 0xE0) == 0xE0;
  return is_mp3_frame || file.substr(8, 4) == "WAVE" || file.starts_with("fLaC") || file.starts_with("ID3") ||
         file.starts_with("OggS");
}

struct SoundBytes {
  static SoundBytes& of(void* self) { return *static_cast<SoundBytes*>(self); }
  static SF_VIRTUAL_IO calls() {
    return {[](void* self) -> sf_count_t { return std::ssize(of(self).file); },
            [](sf_count_t offset, int whence, void* self) {
              SoundBytes& own = of(self);
              const sf_count_t size = std::ssize(own.file);
              const sf_count_t origin = whence == SEEK_SET ? 0 : (whence == SEEK_CUR ? own.at : size);
              return own.at = origin + std::clamp(offset, -origin, size - origin);
            },
            [](void* to, sf_count_t count, void* self) {
              SoundBytes& own = of(self);
              const auto copied = static_cast<sf_count_t>(own.file.copy(static_cast<char*>(to), count, own.at));
              own.at += copied;
              return copied;
            },
            nullptr, [](void* self) { return of(self).at; }};
  }

  std::string_view file;
  sf_count_t at = 0;
};

std::vector<float> resample(const std::vector<float>& from, int from_rate, int rate) {
  std::vector<float> to((from.size() * rate + from_rate - 1) / from_rate);
  const soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
  if (const char* cause = soxr_oneshot(from_rate, rate, 1, from.data(), from.size(), nullptr, to.data(), to.size(),
                                       nullptr, nullptr, &quality, nullptr)) {
    fail("the sound cannot be resampled: {}", cause);
  }
  return to;
}

}  // namespace

std::vector<float> decode_sound(std::string_view file, int rate, int max_seconds, MemoryCheck check_memory) {
  if (!is_known_sound(file)) fail("the file is not a WAV, FLAC, MP3 or Ogg sound");
  SoundBytes bytes{file};
  SF_VIRTUAL_IO calls = SoundBytes::calls();
  SF_INFO info{};
  const std::unique_ptr<SNDFILE, decltype(&sf_close)> sound(sf_open_virtual(&calls, SFM_READ, &info, &bytes), sf_close);
  if (!sound) fail("the sound file is broken, or in an encoding that libsndfile lacks");
  if (info.samplerate < kMinRate || info.samplerate > kMaxRate || info.channels > kMaxChannels) {
    fail("the sound has {} channels at {} Hz; up to {} at {} to {} Hz are taken", info.channels, info.samplerate,
         kMaxChannels, kMinRate, kMaxRate);
  }
  const int64_t most = int64_t{max_seconds} * info.samplerate;
  const auto check_length = [&](int64_t frames) {
    if (frames > most) fail("the sound is longer than {} seconds, which is the model's limit", max_seconds);
  };
  // A stream's header may leave the length open.
  const bool is_known = info.frames != SF_COUNT_MAX;
  if (is_known) check_length(info.frames);
  const int64_t expected = is_known ? info.frames : most;
  check_memory(sizeof(float) * 2 * (expected + expected * rate / info.samplerate));

  constexpr int kBlockFrames = 4096;
  std::vector<float> block(size_t{kBlockFrames} * info.channels);
  std::vector<float> samples;
  for (sf_count_t count = 0; (count = sf_readf_float(sound.get(), block.data(), kBlockFrames)) > 0;) {
    Interruption::check();
    check_length(std::ssize(samples) + count);
    for (const float* frame = block.data(); count-- > 0; frame += info.channels) {
      samples.push_back(std::accumulate(frame, frame + info.channels, 0.0F) / info.channels);
      if (!(std::abs(samples.back()) < 1e10F)) fail("the sound has samples that are not finite, or far out of range");
    }
  }
  if (sf_error(sound.get()) != SF_ERR_NO_ERROR) fail("the sound file is broken: {}", sf_strerror(sound.get()));
  return info.samplerate == rate || samples.empty() ? samples : resample(samples, info.samplerate, rate);
}

}  // namespace nybble
