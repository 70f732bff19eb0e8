#include "serving/attachments.h"

#include <algorithm>

#include "engine/plan.h"
#include "serving/reply.h"
#include "serving/request_error.h"

namespace nybble {

ServedMedia ServedMedia::of(const Plan& plan, MediaAccess access) {
  ServedMedia media{{}, plan.options.media.max_images, plan.options.media.max_sounds, std::move(access)};
  for (const EncoderPlan& encoder : plan.encoders) media.processors.push_back(encoder.layout.processor);
  return media;
}

const Processor* ServedMedia::processor_of(Modality modality) const {
  const auto found = std::ranges::find(processors, modality, &Processor::modality);
  return found == processors.end() ? nullptr : found->get();
}

std::string new_media_mark() { return std::string(kMediaMarkStart) + random_id(); }

void Attachments::add(Modality modality, const Setting& part, const Setting& source, bool is_base64,
                      std::string& text) {
  all_.push_back({modality, part, source, is_base64, new_media_mark()});
  text += all_.back().mark;
}

void Attachments::add_text(const std::string& more, std::string& text) const {
  if (!text.empty() && !more.empty() && (all_.empty() || !text.ends_with(all_.back().mark))) text += '\n';
  text += more;
}

// All that can be refused before anything is fetched.
void Attachments::check(const ServedMedia& media) const {
  int images = 0;
  int sounds = 0;
  for (const Attachment& one : all_) {
    const std::string_view kind = to_string(one.modality);
    const bool is_image = one.modality == Modality::kImage;
    const int limit = is_image ? media.max_images : media.max_sounds;
    if (++(is_image ? images : sounds) > limit && (limit > 0 || !media.processors.empty()))
      one.part.reject(fmt::format("is past the limit of {} {} inputs that --limit-mm-per-prompt sets", limit, kind));
    if (media.processor_of(one.modality) != nullptr) continue;
    one.part.reject(fmt::format("is {} input, but {}", kind,
                                media.processors.empty() ? "only text is supported by this model, as it was started"
                                                         : "this model has no encoder for that"));
  }
  for (const auto& [key, value] : processor_kwargs.entries()) {
    const auto reads = [&, &name = key](const auto& processor) {
      return std::ranges::count(processor->keys(), name) > 0;
    };
    if (std::ranges::none_of(media.processors, reads)) value.reject("is not supported for this model");
  }
}

std::vector<MediaItem> Attachments::read(const ServedMedia& media, int context, MemoryClaim& memory) const {
  if (empty()) return {};
  check(media);
  std::vector<MediaItem> items;
  uint64_t kept_bytes = 0;
  int64_t tokens = 0;
  for (const Attachment& one : all_) {
    const Processor& processor = *media.processor_of(one.modality);
    const auto source = one.source.as<std::string>();
    try {
      const std::string file = one.is_base64 ? decode_base64(source) : read_media(source, media.access);
      const auto claim = [&](uint64_t bytes) { memory.resize(kept_bytes + file.size() + bytes, "decoding a file"); };
      items.push_back({&processor, processor.process(file, processor_kwargs, claim), one.mark});
    } catch (const RequestError&) {
      throw;
    } catch (const Error& error) {
      one.part.reject(fmt::format("cannot be used: {}", error.what()));
    }
    for (const auto& input : items.back().processed.inputs) {
      kept_bytes += input->bytes();
      tokens += input->tokens;
    }
    memory.resize(kept_bytes, "the images and sounds of the request");
    if (tokens <= context) continue;
    throw RequestError(RequestError::Kind::kContextFull,
                       fmt::format("This model's maximum context length is {} tokens, but the first {} of the prompt's "
                                   "images and sounds alone have {}.",
                                   context, items.size(), tokens));
  }
  return items;
}

}  // namespace nybble
