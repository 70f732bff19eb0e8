#include <fmt/core.h>
#include <gmock/gmock.h>

#include <set>

#include "backends/registry/registry.h"
#include "base/files.h"
#include "support/expect_error.h"
#include "support/packed_formats.h"

namespace nybble {
namespace {

using enum Element;

const std::vector<std::string> kPlatforms = {"h100", "a100",   "rtx4090",     "rtx5090",     "b200",
                                             "avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx",
                                             "neon", "b60",    "mi355x"};

// When a fast kernel takes a scheme. kRounding is where it may round activations of its own accord.
enum class Takes { kNever, kRounding, kAlways };
using enum Takes;

struct Expected {
  Scheme scheme;
  Takes int8;
  Takes bf16;
  std::string narrow_mma{};  // the kernel for it on sm_120, if that is not cuda_mma
  bool fused = true;         // by cpu_float, and on a GPU
};

const std::vector<Expected> kExpected = {
    {{{kBF16}}, kNever, kRounding},
    {{{kBF16}, activation_rounding_named("mxfp6")}, kNever, kNever},
    {{{kF16}}, kNever, kNever},
    {{{kF32}}, kNever, kNever},
    {{mx_format(kE2M1)}, kRounding, kRounding},
    {{mx_format(kE2M1), activation_rounding_named("mxfp4")}, kAlways, kAlways, "cuda_mma_scaled"},
    {{mx_format(kE2M1), activation_rounding_named("fp8")}, kNever, kAlways},
    {{mx_format(kE4M3)}, kNever, kRounding},
    {{{kInt4, kF16, 128, true}}, kRounding, kRounding},
    {{{kInt4, kBF16, 32, true}}, kRounding, kRounding},
    {{{kInt4, kF16, 0, true}}, kRounding, kRounding},
    {{{kInt8, kF32}}, kRounding, kNever},
    {{mx_format(kE2M3), activation_rounding_named("mxfp6")}, kAlways, kAlways, "cuda_mma_scaled"},
    {{mx_format(kE3M2)}, kRounding, kRounding},
    {{kNvfp4}, kRounding, kNever},
    {{kNvfp4, ActivationRounding{kE2M1, ScaleRule::kTwoLevel, kNvBlock}}, kAlways, kNever, "cuda_mma_scaled"},
    {{{kE4M3, kF32, 128, false, 128}, ActivationRounding{kE4M3, ScaleRule::kAbsMax, 128}},
     kNever,
     kAlways,
     "cuda_mma_fp8"},
    {{{kInt8, kF16, 32, true}}, kRounding, kNever},
    {{{kInt8, kF16, 16, true}}, kNever, kNever},
    {{{kInt4, kF16, 16}}, kRounding, kNever},
    {{{kInt8, kF32}, ActivationRounding{kInt8, ScaleRule::kStatic, 0}}, kAlways, kNever},
    {{{kInt8, kF32}, ActivationRounding{kInt8, ScaleRule::kMinMax, 0}}, kNever, kNever},
    {{mx_format(kE2M1), activation_rounding_named("mxfp4"), {.rotation = Rotation::hadamard(32)}},
     kAlways,
     kAlways,
     "cuda_mma_scaled"},
    {{{kInt4, kF16, 20, true}}, kNever, kNever, "", false},
};

std::vector<std::string> linear_names() {
  std::vector<std::string> names;
  for (const auto& kernel : kernel_table().linear) names.emplace_back(kernel.name);
  return names;
}

using Names = std::vector<std::string>;

// Fastest first.
Names kernels_that_run(const Expected& row, const std::string& platform, bool approximate) {
  const auto takes = [&](Takes when) { return when == kAlways || (when == kRounding && approximate); };
  const Device device = named_platform(platform).device;
  if (device == Device::kOpenCl)
    return row.fused ? Names{"opencl_matrix", "opencl_fused", "emulation"} : Names{"emulation"};
  const bool gpu = device == Device::kCuda;
  Names kernels;
  if (row.fused && platform == "h100") kernels.emplace_back("cuda_wgmma");
  if ((platform == "rtx5090" && !row.narrow_mma.empty()) || (platform == "rtx4090" && row.narrow_mma == "cuda_mma_fp8"))
    kernels.push_back(row.narrow_mma);
  const int group = row.scheme.weights.group;
  if (platform == "amx" && takes(row.bf16) && (group % 128 == 0 || row.scheme.weights.is_mx()))
    kernels.emplace_back("cpu_amx");
  if (!gpu && takes(row.int8)) kernels.emplace_back("cpu_int8");
  if ((platform == "avx512_bf16" || platform == "amx") && takes(row.bf16)) kernels.emplace_back("cpu_bf16");
  if (row.fused) kernels.emplace_back(gpu ? "cuda_mma" : "cpu_float");
  kernels.emplace_back("emulation");
  return kernels;
}

void for_each_case(FunctionRef<void(const Platform&, const LinearProblem&, const Arithmetic&, const Names&)> check) {
  for (const std::string& name : kPlatforms) {
    const Platform platform = named_platform(name);
    for (const Expected& row : kExpected) {
      for (const auto& [outputs, inputs] : {std::pair{4096, 4096}, {2880, 2880}, {576, 1536}, {50257, 160}}) {
        for (const bool approximate : {true, false}) {
          SCOPED_TRACE(fmt::format("{}, {}, {} x {}", name, to_string(row.scheme), outputs, inputs));
          check(platform, {row.scheme, outputs, inputs}, {.may_approximate = approximate},
                kernels_that_run(row, name, approximate));
        }
      }
    }
  }
}

TEST(Selection, PicksTheFastestKernelAndSaysWhyNotTheOthers) {
  for_each_case(
      [](const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic, const Names& running) {
        const std::string& kernel = running.front();
        const Selection selection = select_linear(kernel_table(), platform, problem, arithmetic, {});
        ASSERT_EQ(selection.kernel, kernel);
        EXPECT_FALSE(selection.forced || selection.description.empty());
        const std::vector<std::string> names = linear_names();
        ASSERT_EQ(names.at(selection.refused.size()), kernel);
        for (size_t i = 0; i < selection.refused.size(); ++i) {
          EXPECT_EQ(selection.refused[i].kernel, names[i]);
          EXPECT_FALSE(selection.refused[i].reason.empty());
        }
        if (problem.inputs == 4096 && problem.scheme.weights.has_scales()) {
          EXPECT_LE(selection.bytes, 1.03 * problem.scheme.weights.packed_bytes(problem.outputs, problem.inputs));
        }
      });
}

TEST(Selection, KeepsEveryFormatFusedAndWithinThreePercentOfItsPackedSize) {
  for (const std::string& name : kPlatforms) {
    for (const WeightFormat& format : test::packed_formats()) {
      for (const auto& [outputs, inputs] : {std::pair{5760, 2880}, {4608, 3584}, {3584, 18944}}) {
        const Selection selection =
            select_linear(kernel_table(), named_platform(name), {{format}, outputs, inputs}, {}, {});
        EXPECT_FALSE(selection.emulated());
        EXPECT_LE(selection.bytes, 1.03 * format.packed_bytes(outputs, inputs)) << name << ", " << to_string(format);
      }
    }
  }
}

TEST(Selection, GivesTheTableInTheDocs) {
  std::string table =
      "| Weights | CPU | CPU with `avx512_bf16` | CPU, with `--activations none` | Ampere, Ada | Hopper | OpenCL |\n"
      "|---|---|---|---|---|---|---|\n";
  std::vector<WeightFormat> formats = test::packed_formats();
  formats.insert(formats.begin(), {kBF16});
  formats.push_back({kInt4, kF16, 24});
  std::set<std::string> listed;
  for (const WeightFormat& format : formats) {
    const auto kernel = [&](const char* platform, bool approximate) {
      return select_linear(kernel_table(), named_platform(platform), {{format}, 4096, 4096},
                           {.may_approximate = approximate}, {})
          .kernel;
    };
    if (!listed.insert(to_string(format)).second) continue;
    table += fmt::format("| {} | `{}` | `{}` | `{}` | `{}` | `{}` | `{}` |\n", to_string(format), kernel("avx2", true),
                         kernel("avx512_bf16", true), kernel("avx2", false), kernel("a100", true), kernel("h100", true),
                         kernel("b60", true));
  }
  EXPECT_NE(read_text_file("docs/formats.md").find("\n\n" + table + "\n"), std::string::npos)
      << "docs/formats.md should hold:\n"
      << table;
}

TEST(Selection, AnOverrideIsObeyedOrIsAnError) {
  for_each_case([](const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic,
                   const Names& running) {
    for (const std::string& name : linear_names()) {
      const bool runs = std::ranges::count(running, name) > 0;
      const auto force = [&] { return select_linear(kernel_table(), platform, problem, arithmetic, {.linear = name}); };
      if (runs) {
        EXPECT_EQ(force().kernel, name);
      } else {
        EXPECT_ERROR(force(), "--linear-backend " + name + " cannot run it: ");
      }
    }
  });
}

TEST(Selection, DisablingAKernelLeavesTheOthers) {
  for_each_case([](const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic,
                   const Names& running) {
    for (const std::string& name : linear_names()) {
      if (name == kEmulation) continue;
      EXPECT_EQ(select_linear(kernel_table(), platform, problem, arithmetic, {.disabled = {name}}).kernel,
                running.at(name == running.front() ? 1 : 0));
      EXPECT_ERROR(select_linear(kernel_table(), platform, problem, arithmetic, {.linear = name, .disabled = {name}}),
                   "cannot run");
    }
  });
}

// Every set of disabled kernels, with every value of the flag.
TEST(Selection, ExpertsAreEmulatedExactlyWhenNothingIsLeftOrItIsAsked) {
  constexpr int kBits = 4;  // kernels that never run the same layer share one
  const std::vector<std::string> native = {
      "cuda_wgmma_moe", "cuda_mma_scaled_moe", "cuda_mma_fp8_moe", "cuda_mma_moe",      "cpu_amx_moe",
      "cpu_int8_moe",   "cpu_bf16_moe",        "cpu_float_moe",    "opencl_matrix_moe", "opencl_fused_moe"};
  for_each_case(
      [&](const Platform& platform, const LinearProblem& problem, const Arithmetic& arithmetic, const Names& running) {
        for (int mask = 0; mask < 1 << kBits; ++mask) {
          KernelOverrides overrides{.linear = "emulation", .disabled = {"cuda_mma", "cpu_int8"}};
          std::vector<std::string> left;
          for (size_t i = 0; i < native.size(); ++i) {
            const bool runs = std::ranges::count(running, native[i].substr(0, native[i].rfind("_moe"))) > 0;
            if ((mask >> i % kBits & 1) != 0) {
              overrides.disabled.push_back(native[i]);
            } else if (runs) {
              left.push_back(native[i]);
            }
          }
          left.emplace_back("emulation");
          const auto pick = [&](const std::string& flag) {
            overrides.moe = flag;
            return select_experts(kernel_table(), platform, problem, arithmetic, overrides);
          };
          EXPECT_EQ(pick("auto").kernel, left.front());
          EXPECT_FALSE(pick("auto").forced);
          EXPECT_EQ(pick("emulation").refused.size(), native.size());
          for (const std::string& name : native) {
            if (std::ranges::count(left, name) > 0) {
              EXPECT_EQ(pick(name).kernel, name);
            } else {
              EXPECT_ERROR(pick(name), "--moe-backend " + name + " cannot run it: ");
            }
          }
        }
      });
}

TEST(Selection, AttentionHasItsOwnRowsAndFlag) {
  for (const std::string& name : kPlatforms) {
    const Platform platform = named_platform(name);
    const bool gpu = platform.device == Device::kCuda;
    const auto pick = [&](int head_dim, const KernelOverrides& overrides) {
      return select_attention(kernel_table(), platform, {28, 4, head_dim}, {}, overrides).kernel;
    };
    const bool cpu = platform.device == Device::kCpu;
    const std::string paged = gpu ? "cuda_paged" : (cpu ? "cpu_paged" : "opencl_paged");
    for (const int head_dim : {64, 80, 128, 256}) {
      EXPECT_EQ(pick(head_dim, {.linear = "emulation"}), platform.compute_capability == 90
                                                             ? "cuda_wgmma_paged"
                                                             : (name == "mi355x" ? "opencl_matrix_paged" : paged));
      EXPECT_EQ(pick(head_dim, {.disabled = {"cuda_wgmma_paged", "opencl_matrix_paged"}}), paged);
    }
    EXPECT_EQ(pick(512, {}), paged);
    EXPECT_EQ(pick(1024, {}), cpu ? paged : "emulation");
    EXPECT_EQ(pick(64, {.attention = "emulation"}), "emulation");
    EXPECT_EQ(
        pick(64, {.disabled = {"cpu_paged", "cuda_wgmma_paged", "cuda_paged", "opencl_matrix_paged", "opencl_paged"}}),
        "emulation");
    EXPECT_ERROR(pick(64, {.attention = gpu ? "cpu_paged" : "cuda_paged"}), "--attention-backend");
  }
}

TEST(Selection, AnFp8CacheHalvesAllButIndexKeys) {
  for (const std::string& name : kPlatforms) {
    const auto bytes = [&](AttentionProblem problem, bool fp8) {
      problem.fp8 = fp8;
      const Selection selection = select_attention(kernel_table(), named_platform(name), problem, {}, {});
      EXPECT_TRUE(selection.description.ends_with(fp8 ? "e4m3 KV" : "bf16 KV"));
      return selection.bytes;
    };
    for (const AttentionProblem& problem : {AttentionProblem{28, 4, 128}, AttentionProblem{16, 1, 576, 0, true}})
      EXPECT_EQ(2 * bytes(problem, true), bytes(problem, false));
    EXPECT_EQ(bytes({16, 2, 128, 0, false, {64, 128, 2, 1}}, true), kPageTokens * (2 * 2 * 128 + 2 * 64));
  }
}

TEST(Selection, OpenClTakesIntegerDotsWhereTheDeviceAndTheSchemeAllow) {
  const auto takes_them = [](const char* platform, const Scheme& scheme) {
    const Selection selection = select_linear(kernel_table(), named_platform(platform), {scheme, 64, 256}, {}, {});
    return selection.description.find("integer") != std::string::npos;
  };
  const ActivationRounding int8 = activation_rounding_named("int8");
  EXPECT_TRUE(takes_them("b60", {{kInt8, kF32}, int8}));
  EXPECT_FALSE(takes_them("mi355x", {{kInt8, kF32}, int8}));
  for (const Scheme& scheme : {Scheme{{kInt8, kF32}}, Scheme{{kE4M3, kF32}, int8}, Scheme{{kInt4, kF16, 16}, int8},
                               Scheme{{kInt8, kF32}, ActivationRounding{kInt8, ScaleRule::kMinMax, 0}}})
    EXPECT_FALSE(takes_them("b60", scheme)) << to_string(scheme);
}

TEST(Selection, RefusesANarrowMmaThatFailedItsSelfTest) {
  Platform platform = named_platform("rtx5090");
  platform.fp8_mma_test = SelfTest::kDisagreed;
  platform.scaled_mma_test = SelfTest::kDidNotRun;
  const auto refused = [&](const Scheme& scheme) {
    const Selection selection = select_linear(kernel_table(), platform, {scheme, 64, 256}, {}, {});
    EXPECT_EQ(selection.kernel, "cuda_mma");
    return selection.refused;
  };
  EXPECT_THAT(refused({{kE4M3, kF32}, activation_rounding_named("fp8")}),
              testing::Contains(RefusedKernel{"cuda_mma_fp8", "the self-test of FP8 mma gave wrong sums"}));
  EXPECT_THAT(
      refused({mx_format(kE2M1), activation_rounding_named("mxfp8")}),
      testing::Contains(RefusedKernel{"cuda_mma_scaled", "the self-test of block-scaled mma did not compile or run"}));
}

TEST(Selection, SaysWhereStoredValuesLoseBits) {
  const auto described = [](const std::string& platform, const Scheme& scheme) {
    const LinearProblem problem = {scheme, 256, 256};
    return select_linear(kernel_table(), named_platform(platform), problem, {}, {}).description + "; " +
           select_experts(kernel_table(), named_platform(platform), problem, {}, {}).description;
  };
  const auto starts_both = [](const std::string& text) {
    return testing::AllOf(testing::StartsWith(text), testing::HasSubstr("; " + text));
  };
  const Scheme awq = {{kInt4, kF16, 128, true}};
  const Scheme blocks = {{kE4M3, kF32, 128, false, 128}, ActivationRounding{kE4M3, ScaleRule::kAbsMax, 128}};
  for (const char* gpu : {"h100", "a100"}) {
    EXPECT_THAT(described(gpu, awq), starts_both("fp16 scales rounded to bf16"));
    EXPECT_THAT(described(gpu, blocks), starts_both("fp32 scales rounded to bf16"));
    EXPECT_THAT(described(gpu, {{kF16}}), starts_both("fp16 weights rounded to bf16"));
    for (const WeightFormat& exact : {WeightFormat{kBF16}, WeightFormat{kInt4, kBF16, 32}, WeightFormat{kInt8, kF32},
                                      WeightFormat{kInt4, kF16, 256}, mx_format(kE2M1), kNvfp4})
      EXPECT_THAT(described(gpu, {exact}), testing::Not(testing::HasSubstr("rounded"))) << to_string(exact);
  }
  for (const char* other : {"avx2", "avx512_bf16", "b60"})
    EXPECT_THAT(described(other, awq), testing::Not(testing::HasSubstr("scales rounded")));
}

TEST(Selection, NamesAreCheckedOnce) {
  const auto resolve = [](const KernelOverrides& overrides) { return resolve_overrides(kernel_table(), overrides); };
  EXPECT_EQ(resolve({.linear = "CPU_Float"}).linear, "cpu_float");
  EXPECT_EQ(resolve({.linear = "marlin"}).linear, "auto");
  EXPECT_EQ(resolve({.moe = "flashinfer_cutlass"}).moe, "auto");
  EXPECT_EQ(resolve({.attention = "FLASH_ATTN"}).attention, "auto");
  EXPECT_ERROR(resolve({.linear = "cpu_paged"}),
               "--linear-backend cpu_paged is unknown; use auto, cuda_wgmma, cuda_mma_scaled");
  EXPECT_ERROR(resolve({.disabled = {"emulation"}}), "cannot be disabled");
  EXPECT_ERROR(named_platform("abacus"), "use h100");
}

}  // namespace
}  // namespace nybble
