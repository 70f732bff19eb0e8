#pragma once

// Kernel selection: a pure function of the platform, the layer and the user's options.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/attention.h"
#include "ops/linear.h"
#include "ops/platform.h"
#include "ops/portable_op.h"

namespace nybble {

inline constexpr std::string_view kEmulation = "emulation";
// What every portable op has: its own kernel on a GPU, and its definition on a CPU.
inline constexpr std::string_view kPortable = "portable";
inline constexpr std::string_view kReference = "reference";

// Why a kernel cannot run something, or nothing if it can.
using Objection = std::optional<std::string>;

// A row of the kernel table. Rows know nothing of each other.
template <typename Problem>
struct Kernel {
  std::string_view name;
  Objection (*objection)(const Platform&, const Problem&, const Arithmetic&);
  // What it computes with, in a few words.
  std::string (*describe)(const Platform&, const Problem&, const Arithmetic&);
  // Resident bytes: a linear layer's weights, one page of an attention layer's cache, or one slot of an op's state.
  uint64_t (*bytes)(const Platform&, const Problem&, const Arithmetic&);
  // The relative error of a row of its output, beside the host's emulation, that its arithmetic can explain.
  double (*tolerance)(const Platform&, const Problem&, const Arithmetic&);
  // Its FP8 products may round MX activations that are under 2^-13 of their token's largest.
  bool folds_activations = false;
  std::string_view op{};  // the portable op that it is for; empty if it takes any
};

// The row for banks of experts of a kernel that takes them as it takes single layers.
template <typename Problem>
constexpr Kernel<Problem> renamed(Kernel<Problem> kernel, std::string_view name) {
  kernel.name = name;
  return kernel;
}

// The tolerance of kernels with bf16 operands: they round inputs, weights or scores, and results, to 8 bits each.
inline constexpr double kBf16LinearTolerance = 0.015;
inline constexpr double kBf16AttentionTolerance = 0.015;
// Of those that round nothing but their sums.
inline constexpr double kFp32Tolerance = 1e-4;

// Fastest first. Each list ends in the emulation, which accepts everything.
struct KernelTable {
  std::vector<Kernel<LinearProblem>> linear;
  std::vector<Kernel<AttentionProblem>> attention;
  std::vector<Kernel<LinearProblem>> experts;  // the problem and the bytes are those of one expert
  std::vector<Kernel<OpProblem>> ops;          // this one ends in kPortable and kReference
};

// Each back end flag is "auto", "emulation" or a kernel's name.
struct KernelOverrides {
  std::string linear = "auto";
  std::string moe = "auto";
  std::string attention = "auto";
  std::vector<std::string> disabled;
};

struct Refusal {
  std::string kernel;
  std::string reason;

  bool operator==(const Refusal&) const = default;
};

struct Selection {
  std::string kernel;
  std::string description;
  uint64_t bytes = 0;
  std::vector<Refusal> refused;  // every row above the chosen one
  double tolerance = 0;
  bool folds_activations = false;
  bool forced = false;
  TileChoices tiles{};  // of a linear layer, where a table has them

  bool emulated() const { return kernel == kEmulation; }
};

// Checks the names against the table, whatever their letter case. The name of one of vLLM's kernels becomes "auto"
// with a notice; any other unknown name is an error.
KernelOverrides resolve_overrides(const KernelTable& table, KernelOverrides overrides);

// A forced kernel that cannot run the problem is an error.
Selection select_linear(const KernelTable& table, const Platform& platform, const LinearProblem& problem,
                        const Arithmetic& arithmetic, const KernelOverrides& overrides);
Selection select_experts(const KernelTable& table, const Platform& platform, const LinearProblem& problem,
                         const Arithmetic& arithmetic, const KernelOverrides& overrides);
Selection select_attention(const KernelTable& table, const Platform& platform, const AttentionProblem& problem,
                           const Arithmetic& arithmetic, const KernelOverrides& overrides);
Selection select_op(const KernelTable& table, const Platform& platform, const OpProblem& problem,
                    const Arithmetic& arithmetic, const KernelOverrides& overrides);

}  // namespace nybble
