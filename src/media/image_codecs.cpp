#include "media/image_codecs.h"

#include <gif_lib.h>
#include <png.h>
#include <webp/demux.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>
#include <memory>

// It needs FILE from above, and jerror.h needs it.
#include <jpeglib.h>
// The codes of its messages.
#include <jerror.h>

#include "base/error.h"
#include "base/interruption.h"

namespace nybble {
namespace {

Image over_white(ImageSize size, const uint8_t* rgba) {
  Image image(size);
  for (size_t i = 0; i < image.rgb.size(); i += 3, rgba += 4) {
    for (int c = 0; c < 3; ++c) image.rgb[i + c] = 255 - ((255 - rgba[c]) * rgba[3] + 127) / 255;
  }
  return image;
}

// libpng and libjpeg report an error by a long jump, so each call to them goes through run(), in a function that owns
// nothing with a destructor.
struct Trap {
  void run(FunctionRef<void()> calls) {
    if (setjmp(landing) != 0) fail("the {} file is broken: {}", format, message.data());
    calls();
  }
  [[noreturn]] void spring(const char* cause) {
    std::snprintf(message.data(), message.size(), "%s", cause);
    std::longjmp(landing, 1);
  }

  const char* format;
  std::jmp_buf landing{};
  std::array<char, JMSG_LENGTH_MAX> message{};
};

struct PngReader {
  explicit PngReader(std::string_view file) : rest(file) {
    const auto on_error = [](png_structp own, const char* cause) {
      static_cast<Trap*>(png_get_error_ptr(own))->spring(cause);
    };
    png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &trap, on_error, [](png_structp, const char*) {});
    info = png_create_info_struct(png);
    png_set_read_fn(png, &rest, [](png_structp own, png_bytep to, size_t count) {
      auto& unread = *static_cast<std::string_view*>(png_get_io_ptr(own));
      if (count > unread.size()) png_error(own, "it ends too soon");
      unread.remove_prefix(unread.copy(reinterpret_cast<char*>(to), count));
    });
  }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }

  Trap trap{"PNG"};
  std::string_view rest;
  png_structp png = nullptr;
  png_infop info = nullptr;
};

struct JpegReader {
  JpegReader() {
    jpeg.err = jpeg_std_error(&errors);
    jpeg.client_data = &trap;
    errors.error_exit = [](j_common_ptr own) {
      std::array<char, JMSG_LENGTH_MAX> cause{};
      own->err->format_message(own, cause.data());
      static_cast<Trap*>(own->client_data)->spring(cause.data());
    };
    // The rest of a file that is cut short would be grey. Cameras cause the other warnings too.
    errors.emit_message = [](j_common_ptr own, int /*level*/) {
      if (own->err->msg_code == JWRN_JPEG_EOF) own->err->error_exit(own);
    };
    // Each scan of a few bytes costs a pass over the picture. Encoders write about ten.
    progress.progress_monitor = [](j_common_ptr own) {
      if (reinterpret_cast<j_decompress_ptr>(own)->input_scan_number > 100)
        static_cast<Trap*>(own->client_data)->spring("it has over 100 scans");
    };
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&jpeg); }

  Trap trap{"JPEG"};
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{};
  jpeg_decompress_struct jpeg{};
};

// Reads up to the first picture's pixels, and returns its transparent colour, if any.
int seek_gif_frame(GifFileType* gif, FunctionRef<void(int)> check) {
  GraphicsControlBlock control{.TransparentColor = NO_TRANSPARENT_COLOR};
  for (GifRecordType type{}; check(DGifGetRecordType(gif, &type)), type != IMAGE_DESC_RECORD_TYPE;) {
    if (type != EXTENSION_RECORD_TYPE) fail("the GIF file has no picture");
    int code = 0;
    GifByteType* block = nullptr;
    check(DGifGetExtension(gif, &code, &block));
    if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr) DGifExtensionToGCB(block[0], block + 1, &control);
    while (block != nullptr) check(DGifGetExtensionNext(gif, &block));
  }
  check(DGifGetImageDesc(gif));
  return control.TransparentColor;
}

}  // namespace

StoredImage decode_png(std::string_view file, SizeCheck check_size) {
  PngReader reader(file);
  png_structp png = reader.png;
  png_infop info = reader.info;
  if (info == nullptr) throw std::bad_alloc();
  int passes = 1;
  reader.trap.run([&] {
    // Texts and colour profiles are of no use here, and may inflate to gigabytes.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, reinterpret_cast<png_const_bytep>("eXIf"), 1);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    png_read_info(png, info);
  });
  const ImageSize size = {static_cast<int>(png_get_image_height(png, info)),
                          static_cast<int>(png_get_image_width(png, info))};
  check_size(size.height, size.width);
  reader.trap.run([&] {
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
  });
  const size_t channels = png_get_channels(png, info);
  std::vector<uint8_t> pixels(channels * size.area());
  for (int row = 0; row < passes * size.height; ++row) {
    Interruption::check();
    reader.trap.run([&] { png_read_row(png, &pixels[channels * size.width * (row % size.height)], nullptr); });
  }
  reader.trap.run([&] { png_read_end(png, info); });

  StoredImage stored{channels == 4 ? over_white(size, pixels.data()) : Image()};
  stored.image.size = size;
  if (channels == 3) stored.image.rgb = std::move(pixels);
  png_uint_32 length = 0;
  if (png_bytep exif = nullptr; png_get_eXIf_1(png, info, &length, &exif) != 0) stored.exif.assign(exif, exif + length);
  return stored;
}

StoredImage decode_jpeg(std::string_view file, SizeCheck check_size) {
  JpegReader reader;
  jpeg_decompress_struct& jpeg = reader.jpeg;
  reader.trap.run([&] {
    jpeg_create_decompress(&jpeg);
    jpeg.progress = &reader.progress;
    jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(file.data()), file.size());
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&jpeg, TRUE);
  });
  check_size(jpeg.image_height, jpeg.image_width);
  StoredImage stored{Image({static_cast<int>(jpeg.image_height), static_cast<int>(jpeg.image_width)})};
  for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker != nullptr && stored.exif.empty();
       marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.starts_with("Exif")) stored.exif = data;
  }

  const bool has_inks = jpeg.num_components == 4;
  jpeg.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
  reader.trap.run([&] { jpeg_start_decompress(&jpeg); });
  std::vector<uint8_t> inks(has_inks ? size_t{4} * jpeg.image_width : 0);
  for (int y = 0; y < stored.image.size.height; ++y) {
    Interruption::check();
    uint8_t* rgb = stored.image.at(y, 0);
    JSAMPROW row = has_inks ? inks.data() : rgb;
    reader.trap.run([&] { jpeg_read_scanlines(&jpeg, &row, 1); });
    // Adobe's programs, and so all others, store inks inverted.
    for (size_t i = 0; i < inks.size(); i += 4) {
      for (int c = 0; c < 3; ++c) *rgb++ = (inks[i + c] * inks[i + 3] + 127) / 255;
    }
  }
  return stored;
}

StoredImage decode_webp(std::string_view file, SizeCheck check_size) {
  const WebPData data = {reinterpret_cast<const uint8_t*>(file.data()), file.size()};
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> chunks(WebPDemux(&data), WebPDemuxDelete);
  if (!chunks) fail("the WebP file is broken");
  const ImageSize size = {static_cast<int>(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT)),
                          static_cast<int>(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH))};
  check_size(size.height, size.width);
  // This decoder takes still pictures too.
  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> decoder(WebPAnimDecoderNew(&data, nullptr),
                                                                                   WebPAnimDecoderDelete);
  uint8_t* rgba = nullptr;
  int time = 0;
  if (!decoder || WebPAnimDecoderGetNext(decoder.get(), &rgba, &time) == 0) fail("the WebP file is broken");
  StoredImage stored{over_white(size, rgba)};
  if (WebPChunkIterator exif{}; WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif) != 0) {
    stored.exif.assign(exif.chunk.bytes, exif.chunk.bytes + exif.chunk.size);
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return stored;
}

StoredImage decode_gif(std::string_view file, SizeCheck check_size) {
  const auto read = [](GifFileType* own, GifByteType* to, int count) {
    auto& unread = *static_cast<std::string_view*>(own->UserData);
    const size_t copied = unread.copy(reinterpret_cast<char*>(to), count);
    unread.remove_prefix(copied);
    return static_cast<int>(copied);
  };
  const auto close = [](GifFileType* own) { DGifCloseFile(own, nullptr); };
  int error = 0;
  const std::unique_ptr<GifFileType, decltype(close)> gif(DGifOpen(&file, read, &error));
  const auto check = [&](int status) {
    const char* cause = status == GIF_OK ? nullptr : GifErrorString(gif ? gif->Error : error);
    if (status != GIF_OK) fail("the GIF file is broken: {}", cause != nullptr ? cause : "it ends too soon");
  };
  check(gif ? GIF_OK : GIF_ERROR);
  const int transparent = seek_gif_frame(gif.get(), check);
  const GifImageDesc& frame = gif->Image;
  const ImageSize size = {std::max(gif->SHeight, frame.Top + frame.Height),
                          std::max(gif->SWidth, frame.Left + frame.Width)};
  check_size(size.height, size.width);
  const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif->SColorMap;
  if (palette == nullptr || frame.Width == 0) fail("the GIF file has no picture");

  Image image(size);
  std::ranges::fill(image.rgb, 255);
  std::vector<GifPixelType> line(frame.Width);
  using Pass = std::pair<int, int>;  // its first row, and its step
  for (const auto& [first, step] :
       frame.Interlace ? std::vector<Pass>{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : std::vector<Pass>{{0, 1}}) {
    for (int y = first; y < frame.Height; y += step) {
      Interruption::check();
      check(DGifGetLine(gif.get(), line.data(), frame.Width));
      for (int x = 0; x < frame.Width; ++x) {
        if (line[x] == transparent || line[x] >= palette->ColorCount) continue;
        const GifColorType& color = palette->Colors[line[x]];
        std::ranges::copy(std::array{color.Red, color.Green, color.Blue}, image.at(frame.Top + y, frame.Left + x));
      }
    }
  }
  return {std::move(image)};
}

}  // namespace nybble
