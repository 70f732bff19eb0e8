#include "kernels/amx_model.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <csignal>
#include <cstring>

#include "backends/cpu/backend.h"
#include "formats/element.h"

namespace nybble::test {

bool can_model_amx() { return std::ranges::count(cpu::runnable_simd(), "avx512_bf16") > 0; }

#if defined(__x86_64__)
namespace {

struct TileRegister {
  int rows = 0;  // until it is configured
  int bytes = 0;
  std::array<std::array<uint8_t, 64>, 16> data{};

  template <typename T>
  T at(int row, int index) const {
    return load<T>(&data[row][index * sizeof(T)]);
  }
  template <typename T>
  static T load(const uint8_t* bytes_at) {
    T value;
    std::memcpy(&value, bytes_at, sizeof value);
    return value;
  }
};

thread_local std::array<TileRegister, 8> tile_registers;

// An instruction with a VEX prefix of three bytes, in the map 0F38.
struct VexInstruction {
  explicit VexInstruction(const mcontext_t& context) {
    constexpr std::array kRegisters = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                       REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    const auto* code = std::bit_cast<const uint8_t*>(context.gregs[REG_RIP]);
    if (code[0] != 0xC4 || (code[1] & 0x1F) != 2) return;
    opcode = code[3] << 4 | (code[2] & 3);
    third = ~code[2] >> 3 & 7;
    first = code[4] >> 3 & 7;
    second = code[4] & 7;
    const int mode = code[4] >> 6;
    if (mode == 3) return;
    int base = second;
    if (second == 4) {
      const int index = (code[5] >> 3 & 7) | (~code[1] >> 3 & 8);
      stride = index == 4 ? 0 : context.gregs[kRegisters[index]] << (code[5] >> 6);
      base = code[length++] & 7;
    }
    const int64_t offset = mode == 1 ? TileRegister::load<int8_t>(code + length)
                                     : (mode == 2 ? TileRegister::load<int32_t>(code + length) : 0);
    length += mode * mode;
    memory = std::bit_cast<uint8_t*>(context.gregs[kRegisters[base | (~code[1] >> 2 & 8)]] + offset);
  }

  int opcode = 0;  // and the prefix, as one more hexadecimal digit
  int length = 5;
  int first = 0;
  int second = 0;
  int third = 0;
  uint8_t* memory = nullptr;
  int64_t stride = 0;
};

float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value; }

bool add_tile_products(TileRegister& sums, const TileRegister& a, const TileRegister& b, bool is_integer) {
  if (sums.rows == 0 || sums.rows != a.rows || sums.bytes != b.bytes || a.bytes != 4 * b.rows) return false;
  for (int m = 0; m < sums.rows; ++m) {
    for (int n = 0; n < sums.bytes / 4; ++n) {
      auto whole = sums.at<uint32_t>(m, n);
      if (is_integer) {
        for (int k = 0; k < a.bytes; ++k) whole += a.at<int8_t>(m, k) * b.at<int8_t>(k / 4, 4 * n + k % 4);
      } else {
        std::array<float, 2> halves{};
        for (int k = 0; k < a.bytes / 2; ++k) {
          halves[k % 2] = flushed(std::fma(flushed(decode_bf16(a.at<uint16_t>(m, k))),
                                           flushed(decode_bf16(b.at<uint16_t>(k / 2, 2 * n + k % 2))), halves[k % 2]));
        }
        whole = float_bits(flushed(flushed(bits_float(whole)) + flushed(halves[0] + halves[1])));
      }
      std::memcpy(&sums.data[m][4 * n], &whole, sizeof whole);
    }
  }
  return true;
}

// False where the real instruction would fault too.
bool execute(const VexInstruction& instruction) {
  TileRegister& tile = tile_registers[instruction.first];
  switch (instruction.opcode) {
    case 0x490:  // LDTILECFG, or without memory TILERELEASE
      tile_registers = {};
      for (int i = 0; instruction.memory != nullptr && i < std::ssize(tile_registers); ++i) {
        tile_registers[i] = {instruction.memory[48 + i], TileRegister::load<uint16_t>(instruction.memory + 16 + 2 * i)};
        if (instruction.memory[0] != 1 || tile_registers[i].rows > 16 || tile_registers[i].bytes > 64) return false;
      }
      return true;
    case 0x493:  // TILEZERO
      tile.data = {};
      return tile.rows > 0;
    case 0x4B1:  // TILELOADDT1
    case 0x4B3:  // TILELOADD
      for (int row = 0; row < tile.rows; ++row)
        std::memcpy(tile.data[row].data(), instruction.memory + row * instruction.stride, tile.bytes);
      return tile.rows > 0;
    case 0x4B2:  // TILESTORED
      for (int row = 0; row < tile.rows; ++row)
        std::memcpy(instruction.memory + row * instruction.stride, tile.data[row].data(), tile.bytes);
      return tile.rows > 0;
    case 0x5E3:  // TDPBSSD
    case 0x5C2:  // TDPBF16PS
      return add_tile_products(tile, tile_registers[instruction.second], tile_registers[instruction.third],
                               instruction.opcode == 0x5E3);
    default:
      return false;
  }
}

void on_refused_instruction(int /*signal*/, siginfo_t* /*info*/, void* interrupted) {
  mcontext_t& context = static_cast<ucontext_t*>(interrupted)->uc_mcontext;
  if (const VexInstruction instruction(context); execute(instruction)) {
    context.gregs[REG_RIP] += instruction.length;
  } else {
    std::signal(SIGILL, SIG_DFL);
  }
}

}  // namespace

void start_amx_model() {
  struct sigaction action{};
  action.sa_sigaction = on_refused_instruction;
  action.sa_flags = SA_SIGINFO;
  ::sigaction(SIGILL, &action, nullptr);
}
#else
void start_amx_model() {}
#endif

}  // namespace nybble::test
