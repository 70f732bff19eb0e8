#pragma once

// The kernel table, and selection from it: a pure function of the platform, the layer and the user's options. Each back
// end fills in its rows, compile/ selects one for each slot, and the engine loads the slot through that row.

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ops/backend.h"

namespace nybble {

inline constexpr std::string_view kEmulation = "emulation";
// What every portable op has: its own kernel on a GPU, and its definition on a CPU.
inline constexpr std::string_view kPortable = "portable";
inline constexpr std::string_view kReference = "reference";

// Why a kernel cannot run something, or nothing if it can.
using Refusal = std::optional<std::string>;

// The refusal of a kernel whose matrix instruction failed its self-test.
Refusal unless_passed(SelfTest test, std::string_view instruction);

// Each makes a kernel for a problem that its row supports, on the back end of the platform that it was asked about.
using LinearLoader = std::unique_ptr<Linear> (*)(Backend&, const GroupedLinear&);
using AttentionLoader = std::unique_ptr<Attention> (*)(Backend&, const AttentionLayer&);
using OpLoader = std::unique_ptr<OpKernel> (*)(Backend&, const OpProblem&);
using Loader = std::variant<LinearLoader, AttentionLoader, OpLoader>;

struct MlaHead;
// Whether an attention kernel also has MLA's expanded form for such heads.
using MlaTest = Refusal (*)(const Platform&, const AttentionProblem&, const MlaHead&, const Arithmetic&);

// A row of the kernel table. Rows know nothing of each other.
template <typename Problem>
struct Kernel {
  std::string_view name;
  Loader load;  // null in a build without its back end
  Refusal (*supports)(const Platform&, const Problem&, const Arithmetic&);
  // What it computes with, in a few words.
  std::string (*describe)(const Platform&, const Problem&, const Arithmetic&);
  // Resident bytes: a linear layer's weights, one page of an attention layer's cache, or one slot of an op's state.
  uint64_t (*bytes)(const Platform&, const Problem&, const Arithmetic&);
  // The relative error of a row of its output, beside the host's emulation, that its arithmetic can explain.
  double (*tolerance)(const Platform&, const Problem&, const Arithmetic&);
  MlaTest expands = nullptr;
  // Its FP8 GEMMs may round MX activations that are under 2^-13 of their token's largest.
  bool folds_activations = false;
  // It copies the FP8 pages of one layer that a step's prompts see, StepLimits::prompt_pages() at most, to bf16.
  bool widens_kv = false;
  std::string_view op{};  // the portable op that it is for; empty if it takes any
};

// The row for grouped GEMMs of a kernel that takes them as it takes single layers.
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

struct RefusedKernel {
  std::string kernel;
  std::string reason;

  bool operator==(const RefusedKernel&) const = default;
};

struct Selection {
  std::string kernel;
  Loader loader;
  MlaTest expands = nullptr;
  std::string description;
  uint64_t bytes = 0;
  std::vector<RefusedKernel> refused;  // every row above the chosen one
  double tolerance = 0;
  bool folds_activations = false;
  bool widens_kv = false;
  bool forced = false;
  TileChoices tiles{};  // of a linear layer, where a table has them

  bool emulated() const { return kernel == kEmulation; }
  std::unique_ptr<Linear> load(Backend& backend, const GroupedLinear& grouped) const {
    return std::get<LinearLoader>(loader)(backend, grouped);
  }
  std::unique_ptr<Attention> load(Backend& backend, const AttentionLayer& layer) const {
    return std::get<AttentionLoader>(loader)(backend, layer);
  }
  std::unique_ptr<OpKernel> load(Backend& backend, const OpProblem& problem) const {
    return std::get<OpLoader>(loader)(backend, problem);
  }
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
