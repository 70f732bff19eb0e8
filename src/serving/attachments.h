#pragma once

// The pictures and sounds of a request, from their URLs to encoders' inputs, within the server's limits. Protocols
// collect Attachments, and the making of a prompt reads them.

#include "media/processor.h"
#include "media/source.h"
#include "serving/request_memory.h"

namespace nybble {

struct Plan;

// What a served model takes besides text.
struct ServedMedia {
  static ServedMedia of(const Plan& plan, MediaAccess access = {});

  std::vector<std::shared_ptr<const Processor>> processors;
  int max_images = 0;  // of a prompt
  int max_sounds = 0;
  MediaAccess access;

  // Null if it has no such encoder.
  const Processor* processor_of(Modality modality) const;
};

// One that has been decoded.
struct MediaItem {
  const Processor* processor;
  Processed processed;
  std::string mark;  // as in its Attachment
};

// A random word, which holds the place of a picture or a sound in a message's text, and which no client can write.
std::string new_media_mark();
inline constexpr std::string_view kMediaMarkStart = "MEDIA";

class Attachments {
 public:
  // `source` is a URL, or with `is_base64` the data itself. `part` names it in errors. Adds its mark to the text.
  void add(Modality modality, const Setting& part, const Setting& source, bool is_base64, std::string& text);
  // Adds text after a line feed, unless a mark comes just before.
  void add_text(const std::string& more, std::string& text) const;

  bool empty() const { return all_.empty(); }
  // Fetches and decodes them, which can take long, and stops as soon as they pass the context.
  std::vector<MediaItem> read(const ServedMedia& media, int context, MemoryClaim& memory) const;

  Setting processor_kwargs;  // the request's mm_processor_kwargs

 private:
  struct Attachment {
    Modality modality;
    Setting part;
    Setting source;
    bool is_base64;
    std::string mark;
  };

  void check(const ServedMedia& media) const;

  std::vector<Attachment> all_;
};

}  // namespace nybble
