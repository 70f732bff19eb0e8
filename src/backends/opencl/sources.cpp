#include "backends/opencl/sources.h"

#include <algorithm>
#include <vector>

#include "backends/opencl/strips.h"
#include "base/error.h"
#include "ops/portable_op.h"

namespace nybble::opencl {
namespace {

constexpr std::string_view kArguments =
#include "arguments.inc"
    ;
constexpr std::string_view kCommon =
#include "common.inc"
    ;
constexpr std::string_view kCodecs =
#include "codecs.inc"
    ;
constexpr std::string_view kStripReader =
#include "strip_reader.inc"
    ;
constexpr std::string_view kGemmIo =
#include "gemm_io.inc"
    ;
constexpr std::string_view kGemmFewRows =
#include "gemm_few_rows.inc"
    ;
constexpr std::string_view kGemmOneRow =
#include "gemm_one_row.inc"
    ;
constexpr std::string_view kGemmTiles =
#include "gemm_tiles.inc"
    ;
constexpr std::string_view kPrologue =
#include "prologue.inc"
    ;
constexpr std::string_view kRows =
#include "rows.inc"
    ;
constexpr std::string_view kMatrixUnit =
#include "matrix_unit.inc"
    ;
constexpr std::string_view kGemmMatrix =
#include "gemm_matrix.inc"
    ;
constexpr std::string_view kScaledUnit =
#include "scaled_unit.inc"
    ;
constexpr std::string_view kWaveTiles =
#include "wave_tiles.inc"
    ;
constexpr std::string_view kGemmScaled =
#include "gemm_scaled.inc"
    ;
constexpr std::string_view kRouting =
#include "routing.inc"
    ;
constexpr std::string_view kKvCache =
#include "kv_cache.inc"
    ;
constexpr std::string_view kRope =
#include "rope.inc"
    ;
constexpr std::string_view kBlockIndex =
#include "block_index.inc"
    ;
constexpr std::string_view kAttention =
#include "attention.inc"
    ;
constexpr std::string_view kAttentionMatrix =
#include "attention_matrix.inc"
    ;
constexpr std::string_view kSampling =
#include "sampling.inc"
    ;
constexpr std::string_view kPortableArgs =
#include "portable_args.inc"
    ;
constexpr std::string_view kPortablePrelude =
#include "portable.inc"
    ;

std::string constants() {
  std::string text = fmt::format(
      "#define PAGE_TOKENS {}\n#define MOST_EXPERTS {}\n#define MOST_CHOICES {}\n#define MOST_LOGPROBS {}\n"
      "#define NON_FINITE_LOGITS ({})\n#define BANNED_LOGIT ({:a}f)\n#define MASKED_LOGIT ({:a}f)\n",
      kPageTokens, kMaxExperts, kMaxChoices, kMaxLogprobs, kNonFiniteLogits, kBannedLogit, kMaskedLogit);
  for (int element = 0; element <= static_cast<int>(Element::kE8M0); ++element)
    text += fmt::format("#define {} {}\n", macro_of(static_cast<Element>(element)), element);
  return text;
}

}  // namespace

// A file with several kernels keeps each under its ENTRY_ macro, so that a program compiles only its own.
std::string source_of(std::string_view kernel) {
  using Names = std::vector<std::string_view>;
  const std::vector<std::pair<Names, Names>> programs = {
      {{"gemm_few_rows"}, {kStripReader, kGemmIo, kGemmFewRows}},
      {{"gemm_one_row"}, {kStripReader, kGemmIo, kGemmFewRows, kGemmOneRow}},
      {{"gemm_tiles"}, {kStripReader, kGemmIo, kGemmTiles}},
      {{"gemm_matrix", "add_splits", "narrow_rows"}, {kStripReader, kGemmIo, kMatrixUnit, kWaveTiles, kGemmMatrix}},
      {{"gemm_scaled", "encode_rows"}, {kStripReader, kGemmIo, kScaledUnit, kWaveTiles, kGemmScaled}},
      {{"test_scaled_unit"}, {kScaledUnit}},
      {{"test_matrix_unit"}, {kMatrixUnit}},
      {{"prepare"}, {kPrologue}},
      {{"look_up"}, {kRows}},
      {{"choose", "choose_all", "sort_pairs", "combine"}, {kRouting}},
      {{"store_heads"}, {kKvCache, kRope}},
      {{"score_blocks", "keep_blocks"}, {kKvCache, kBlockIndex}},
      {{"attend", "attend_plainly", "merge_parts"}, {kKvCache, kAttention}},
      {{"attend_on_matrix"}, {kKvCache, kAttention, kMatrixUnit, kAttentionMatrix}},
      {{"accept_drafts", "report", "count_awaited", "adjust", "filter", "draw_part", "pick"}, {kSampling}}};
  for (const auto& [kernels, files] : programs) {
    if (std::ranges::count(kernels, kernel) == 0) continue;
    std::string text = fmt::format("#define ENTRY_{}\n{}{}{}{}", kernel, constants(), kArguments, kCommon, kCodecs);
    for (const std::string_view file : files) text += file;
    return text;
  }
  for (const OpFolder& op : op_folders()) {
    if (kernel == fmt::format("{}_op", op.name))
      return fmt::format("{}{}{}{}{}", kArguments, kCommon, kPortableArgs, kPortablePrelude, op.kernel_source);
  }
  fail("there is no OpenCL kernel called {}", kernel);
}

}  // namespace nybble::opencl
