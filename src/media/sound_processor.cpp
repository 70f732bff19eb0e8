#include "media/sound_processor.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/integers.h"
#include "base/interruption.h"
#include "media/sound.h"

namespace nybble {
namespace {

// So many chunks fill a GEMM's tiles, and others' requests get their turn between such inputs.
constexpr int kChunksAtOnce = 16;

// Slaney's scale is linear up to 1 kHz, which is mel 15, and logarithmic above.
double hertz_of_mel(double mel) { return mel < 15 ? mel * 200 / 3 : 1000 * std::exp(std::log(6.4) / 27 * (mel - 15)); }

// Triangles of equal area up to 8 kHz, as [frequency][bin].
std::vector<float> mel_filters(int frequencies, int bins, int rate) {
  const double top = 15 + std::log(8.0) * 27 / std::log(6.4);
  const auto corner = [&](int index) { return hertz_of_mel(top * index / (bins + 1)); };
  std::vector<float> filters(size_t{1} * frequencies * bins);
  for (int bin = 0; bin < bins; ++bin) {
    const double low = corner(bin);
    const double peak = corner(bin + 1);
    const double high = corner(bin + 2);
    for (int index = 0; index < frequencies; ++index) {
      const double hertz = 0.5 * rate * index / (frequencies - 1);
      const double height = std::min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
      filters[index * bins + bin] = std::max(0.0, height) * 2 / (high - low);
    }
  }
  return filters;
}

// The Fourier transform under a Hann window, as [sample][cosines, then sines]. At 400 samples a matrix is quick enough.
std::vector<float> windowed_fourier(int window, int frequencies) {
  std::vector<float> matrix(size_t{2} * window * frequencies);
  for (int sample = 0; sample < window; ++sample) {
    const double angle = 2 * std::numbers::pi * sample / window;
    const double hann = 0.5 - 0.5 * std::cos(angle);
    for (int index = 0; index < frequencies; ++index) {
      matrix[2 * sample * frequencies + index] = hann * std::cos(angle * index);
      matrix[(2 * sample + 1) * frequencies + index] = hann * std::sin(angle * index);
    }
  }
  return matrix;
}

void add_scaled(float factor, const float* from, float* to, int count) {
  for (int i = 0; i < count; ++i) to[i] += factor * from[i];
}

}  // namespace

SoundProcessor::SoundProcessor(MediaMarkup own_markup, int mel_bins, int chunk_rows, const ProcessorSettings& settings)
    : Processor(Modality::kAudio, std::move(own_markup)),
      bins_(mel_bins),
      chunk_rows_(chunk_rows),
      rate_(read_count(settings.stored["sampling_rate"], 16000, 96000)),
      hop_(read_count(settings.stored["hop_length"], 160, 4096)),
      window_(read_count(settings.stored["n_fft"], 400, 4096)),
      max_seconds_(read_count(settings.stored["chunk_length"], 300, 3600)) {
  const Setting& stored = settings.stored;
  if (stored["feature_size"].value_or(bins_) != bins_) stored["feature_size"].reject("is not num_mel_bins");
  if (window_ % 2 != 0) stored["n_fft"].reject("must be even");
  for (const char* key : {"dither", "padding_value"}) {
    if (stored[key].value_or(0.0) != 0) stored[key].reject("must be 0");
  }
  limits = {kChunksAtOnce * chunk_rows, kChunksAtOnce};
}

// Frames are centred on their samples. The sound is padded with silence to the longest length, and mirrored at both
// ends of that. The frames that reach into its end count for the loudest one too.
std::vector<float> SoundProcessor::log_mel(const std::vector<float>& samples) const {
  const int frequencies = window_ / 2 + 1;
  const std::vector<float> fourier = windowed_fourier(window_, frequencies);
  const std::vector<float> filters = mel_filters(frequencies, bins_, rate_);
  const int length = static_cast<int>(samples.size());
  const int padded = max_seconds_ * rate_;
  const int frames = std::min(padded / hop_, ceil_div(length + window_ / 2, hop_));
  std::vector<float> mel(size_t{1} * frames * bins_);
  std::vector<float> spectrum(size_t{2} * frequencies);
  for (int frame = 0; frame < frames; ++frame) {
    Interruption::check();
    std::ranges::fill(spectrum, 0.0F);
    for (int i = 0; i < window_; ++i) {
      int at = std::abs(frame * hop_ - window_ / 2 + i);
      if (at >= padded) at = std::abs(2 * (padded - 1) - at);
      if (at < length) add_scaled(samples[at], &fourier[2 * i * frequencies], spectrum.data(), 2 * frequencies);
    }
    for (int i = 0; i < frequencies; ++i) {
      const float power = spectrum[i] * spectrum[i] + spectrum[frequencies + i] * spectrum[frequencies + i];
      add_scaled(power, &filters[i * bins_], &mel[size_t{1} * frame * bins_], bins_);
    }
  }
  float loudest = -10;
  for (float& value : mel) loudest = std::max(loudest, value = std::log10(std::max(value, 1e-10F)));
  mel.resize(size_t{1} * std::min(frames, ceil_div(length, hop_)) * bins_);
  for (float& value : mel) value = (std::max(value, loudest - 8) + 4) / 4;
  return mel;
}

Processed SoundProcessor::arrange(const std::vector<float>& frames) const {
  const int count = static_cast<int>(frames.size()) / bins_;
  Processed processed;
  // A token is the mean of two rows, so a last row by itself makes none.
  for (int first = 0; first + 1 < ceil_div(count, 2); first += limits.rows) {
    auto input = std::make_shared<EncoderInput>();
    input->modality = Modality::kAudio;
    input->rows = std::min(limits.rows, ceil_div(count, 2) - first);
    input->tokens = input->rows / 2;
    input->features.resize(size_t{kTaps} * input->rows * tap_columns());
    float* tap = input->features.data();
    for (int row = first; row < first + input->rows; ++row) {
      if (row % chunk_rows_ == 0) input->spans.push_back(std::min(chunk_rows_, first + input->rows - row));
      input->places.insert(input->places.end(), {0, static_cast<float>(row % chunk_rows_)});
      const int start = row / chunk_rows_ * 2 * chunk_rows_;
      const auto is_in_chunk = [&](int at) { return at >= start && at < std::min(count, start + 2 * chunk_rows_); };
      for (int center = 2 * row - 1; center <= 2 * row + 1; ++center, tap += tap_columns()) {
        if (!is_in_chunk(center)) continue;
        tap[kTaps * bins_] = 1;
        for (int i = 0; i < kTaps; ++i) {
          if (const int at = center - 1 + i; is_in_chunk(at)) std::copy_n(&frames[at * bins_], bins_, tap + i * bins_);
        }
      }
    }
    input->seal();
    processed.inputs.push_back(std::move(input));
    processed.expansion += markup.token;
  }
  return processed;
}

Processed SoundProcessor::process(std::string_view file, const Setting& /*overrides*/, MemoryCheck check_memory) const {
  Processed processed = arrange(log_mel(decode_sound(file, rate_, max_seconds_, check_memory)));
  if (processed.inputs.empty()) fail("the sound is too short to make a token");
  return processed;
}

std::shared_ptr<const EncoderInput> SoundProcessor::sample() const {
  std::vector<float> noise(size_t{4} * chunk_rows_ * bins_);
  for (size_t i = 0; i < noise.size(); ++i) noise[i] = static_cast<float>(random_bits(1, i) & 255) / 128 - 1;
  return arrange(noise).inputs.front();
}

}  // namespace nybble
