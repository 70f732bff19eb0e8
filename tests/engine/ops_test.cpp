// Every portable op, on every back end. It finds the ops by their folders, and their kernels in the table.

#include "backends/registry/registry.h"
#include "kernels/rig.h"
#include "ops/delta_net.h"
#include "tools/verify/op_checks.h"

namespace nybble::test {
namespace {

class PortableOps : public DeviceTest {
 protected:
  static void check_every_kernel(const OpProblem& problem, const Platform& platform, const Arithmetic& arithmetic) {
    // Each kernel that is chosen is then disabled, down to the op's own.
    for (KernelOverrides overrides;;) {
      const OpSlot slot{"", problem, select_op(kernel_table(), platform, problem, arithmetic, overrides)};
      EXPECT_LE(op_error(slot, platform, arithmetic), slot.selection.tolerance)
          << problem.op->name() << " " << problem.op->describe() << " by " << slot.selection.kernel << " "
          << platform.simd;
      if (slot.selection.kernel == kPortable || slot.selection.kernel == kReference) return;
      overrides.disabled.push_back(slot.selection.kernel);
    }
  }
};

TEST_P(PortableOps, MatchTheirReference) {
  for (const OpFolder& folder : op_folders()) {
    const std::vector<OpProblem> examples = folder.examples();
    EXPECT_FALSE(examples.empty()) << folder.name;
    for (const OpProblem& problem : examples) {
      EXPECT_EQ(problem.op->name(), folder.name);
      for (const Platform& platform : platforms_) check_every_kernel(problem, platform, {});
    }
  }
}

// Batch invariance takes other kernels for long sequences.
TEST_P(PortableOps, FusedDeltaNetsMatchTheirReference) {
  int claimed = 0;
  for (const OpProblem& problem :
       {delta_net_example({2, 6, 128, 128}, 4), delta_net_example({2, 2, 128, 128}, 4),
        delta_net_example({2, 10, 128, 128}, 4), delta_net_example({1, 3, 128, 128}, 4, true),
        delta_net_example({2, 4, 21, 45}, 2), delta_net_example({1, 1, 8, 3}, 7)}) {
    for (const Platform& platform : platforms_) {
      for (const Arithmetic& arithmetic : {Arithmetic{}, Arithmetic{.batch_invariant = true}}) {
        const OpSlot slot{"", problem, select_op(kernel_table(), platform, problem, arithmetic, {})};
        if (slot.selection.kernel == kReference) continue;
        ++claimed;
        EXPECT_LE(op_error(slot, platform, arithmetic), slot.selection.tolerance)
            << problem.op->describe() << " by " << slot.selection.kernel << " " << platform.simd;
      }
    }
  }
  EXPECT_EQ(claimed > 0, GetParam() != "opencl");
}

NYBBLE_TEST_ON_DEVICES(PortableOps);

}  // namespace
}  // namespace nybble::test
