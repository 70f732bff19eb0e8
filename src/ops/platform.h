#pragma once

// The description of a device that kernel selection goes by. Back ends detect it, or `explain --platform` names one
// that is not there.

#include <cstdint>
#include <optional>
#include <string>

#include "formats/element.h"

namespace nybble {

enum class Device { kCpu, kCuda, kOpenCl };

// Whose matrix instructions an OpenCL device has. kPlain stands in for them on any device.
enum class MatrixUnit : uint8_t { kNone, kPlain, kNvidia, kCdna, kCdna4, kRdna3, kRdna4, kXmx };
enum class SelfTest : uint8_t { kPassed, kDidNotRun, kDisagreed };

// What an OpenCL device lists beyond the core of the language.
struct Extensions {
  bool sub_groups = false;
  bool halves = false;
  bool integer_dots = false;
  MatrixUnit matrix_unit = MatrixUnit::kNone;
  SelfTest matrix_test = SelfTest::kPassed;
};

// All that kernel selection may know of a machine, which need not be this one.
struct Platform {
  std::string name;
  Device device = Device::kCpu;
  std::string simd;            // CPU: the instruction set that the kernels run, or empty if none will do
  int compute_capability = 0;  // CUDA: 90 for sm_90
  uint64_t memory_bytes = 0;   // free for a model; 0 if unknown
  int devices = 1;             // of this kind in the machine
  int index = 0;               // of the one to use
  std::string driver;          // OpenCL
  Extensions extensions;
  uint64_t largest_buffer = 0;  // 0 if there is no such limit
  // CUDA: on a card that has the instruction
  SelfTest fp8_mma_test = SelfTest::kPassed;
  SelfTest scaled_mma_test = SelfTest::kPassed;

  // The type of values between layers. The residual stream and the logits are always fp32.
  Element activation_type() const { return device == Device::kCuda ? Element::kBF16 : Element::kF32; }
};

// A device of this machine, or an entry that says why there is none.
struct FoundDevice {
  std::string flag;  // its value of --device
  Platform platform;
  std::optional<std::string> problem;  // why it cannot be used
};

// What the user asked of the arithmetic, beyond what the checkpoint declares.
struct Arithmetic {
  bool float32 = false;          // activations and KV stay in fp32
  bool may_approximate = true;   // a kernel may round activations that the scheme does not
  bool batch_invariant = false;  // always so on the CPU
};

}  // namespace nybble
