#include <gmock/gmock.h>

#include <map>

#include "backends/registry/registry.h"
#include "base/files.h"
#include "cli/command_line.h"
#include "engine/engine.h"
#include "faults/injector.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace nybble::test {
namespace {

namespace fs = std::filesystem;
using Files = std::map<std::string, std::string>;

// Folders too, so that none can be left behind.
Files files_in(const ScratchFolder& folder) {
  Files files;
  for (const fs::path& path : fs::recursive_directory_iterator(folder.path()))
    files[path] = fs::is_regular_file(path) ? read_file(path) : "";
  return files;
}

void check_all_or_nothing(Fault fault, bool folder_exists) {
  const ScratchFolder folder;
  if (folder_exists) fs::create_directory(folder.path() / "out");
  const Files nothing = files_in(folder);
  const std::vector<std::string> arguments = {
      "quantize", "tests/checkpoints/llama-bf16", folder.path() / "out", "-q", "nvfp4", "--threads", "2"};
  ASSERT_EQ(cli::run_command_line(arguments), 0);
  const Files whole = files_in(folder);
  int status = 0;
  std::string log;
  const auto trial = [&] {
    {
      const Spared spared;
      fs::remove_all(folder.path() / "out");
      if (folder_exists) fs::create_directory(folder.path() / "out");
      testing::internal::CaptureStderr();
    }
    status = cli::run_command_line(arguments);
    const Spared spared;
    log = testing::internal::GetCapturedStderr();
  };
  const auto check = [&](bool met) {
    const Files files = files_in(folder);
    // Only the last line, which says that it is done, can fail after the folder has its name.
    EXPECT_TRUE(files == whole || (files == nothing && status == 1)) << files.size() << " files, " << log;
    EXPECT_TRUE(met || status == 0) << log;
    const char* cause = fault == Fault::kFullDisk ? "No space left" : (fault == Fault::kRead ? "llama-bf16" : "memory");
    if (status != 0) {
      EXPECT_THAT(log, testing::ContainsRegex(
                           fmt::format("^((Quantizing|note: not copied)[^\n]*\n)*error: [^\n]*{}[^\n]*\n$", cause)));
    }
  };
  EXPECT_GT(sweep(fault, 150, trial, check), 20);
}

class Quantize : public testing::TestWithParam<Fault> {};

TEST_P(Quantize, WritesAllOrNothing) { check_all_or_nothing(GetParam(), false); }

TEST(QuantizeIntoAFolder, WritesAllOrNothingOnAFullDisk) { check_all_or_nothing(Fault::kFullDisk, true); }

constexpr std::array kFaultNames = {"NoMemory", "BadReads", "AFullDisk"};
INSTANTIATE_TEST_SUITE_P(Under, Quantize, testing::Values(Fault::kAllocation, Fault::kRead, Fault::kFullDisk),
                         [](const auto& test) { return kFaultNames[test.index]; });

TEST(Tune, KeepsTheOldTilesOrStoresTheNew) {
  const ScratchFolder folder;
  const fs::path file = folder.path() / "tiles.json";
  const std::vector<TileRow> rows = {{{.outputs = 128}, {64, 16}}};
  store_tiles(file, {{{.outputs = 64}, {64, 32}}});
  const Files before = files_in(folder);
  store_tiles(file, rows);
  const Files after = files_in(folder);
  for (const Fault fault : {Fault::kAllocation, Fault::kRead, Fault::kFullDisk}) {
    bool stored = false;
    const auto trial = [&] {
      {
        const Spared spared;
        folder.write("tiles.json", before.begin()->second);
      }
      try {
        store_tiles(file, rows);
        stored = true;
      } catch (const std::exception&) {
        stored = false;
      }
    };
    const auto check = [&](bool met) {
      EXPECT_NE(stored, met);
      EXPECT_EQ(files_in(folder), stored ? after : before);
    };
    EXPECT_GT(sweep(fault, 1000, trial, check), 1);
  }
}

TEST(Load, AFileThatShrinksIsAnErrorAndNoSignal) {
  for (const char* name : {"qwen3-fp16-yarn", "qwen2-awq-gemm", "llama-gptq-4bit-desc-act", "gpt-oss-quark-router"}) {
    const ScratchFolder folder;
    fs::copy(fs::path("tests/checkpoints") / name, folder.path());
    Plan plan = make_plan(folder.path(), detect_platform("cpu"), {.threads = 2});
    fs::resize_file(folder.path() / "model.safetensors", fs::file_size(folder.path() / "model.safetensors") / 2);
    EXPECT_ERROR(Engine(std::move(plan)).busy(), "model.safetensors: the disk failed, or the file has shrunk") << name;
  }
}

}  // namespace
}  // namespace nybble::test
