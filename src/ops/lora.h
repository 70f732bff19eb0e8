#pragma once

// What LoRA adapters add to one GEMM, where each sequence has its own adapter or none. It takes two ops, which share
// this: lora_shrink, by A from the GEMM's input, and lora_expand, by B into its output. compile/adapters.cpp places
// them.
//
// After its node's input each has a table, of the activation type, with slot_rows() rows for each adapter that is
// loaded. The Model keeps it, and fills a slot with what slot_values() makes.
//
// The shrink leaves its sums in terms, one for each kLoraSplit inputs, so that a few rows still fill a GPU. A term has
// a sum for each rank of each part, and then the sum of the inputs' squares. From those the expansion finishes any RMS
// norm that the GEMM has taken in, whose weights are in A.

#include "base/function_ref.h"
#include "formats/adapter.h"
#include "ops/gemm.h"
#include "ops/lora_tiles.h"
#include "ops/portable_op.h"

namespace nybble {

inline constexpr int kMaxAdapterSlots = 256;

// The GEMM, and the room for its adapters.
struct LoraLayer {
  struct Target {
    std::string module;  // empty for a part that takes no adapter
    int outputs = 0;
    PartOrigin origin;
  };

  std::vector<Target> parts;
  int inputs = 0;
  std::optional<RmsNorm> norm;
  bool of_outputs = false;
  int slots = 1;
  int rank = kLoraRankUnit;  // the most, in whole units

  int outputs() const;
  int sums() const { return static_cast<int>(parts.size()) * rank; }
  int terms() const { return ceil_div(inputs, kLoraSplit); }
  int shrunk_columns() const { return terms() * (sums() + 1); }
};

// Adds to each of `sums` the dot product of the input with one row of the weights.
using AddDots = void (*)(std::span<const float> input, const float* weights, int stride, std::span<float> sums);

struct LoraOp : PortableOp {
  explicit LoraOp(std::shared_ptr<const LoraLayer> own) : layer(std::move(own)) {}

  std::string describe() const override;
  int threads() const override { return 128; }
  void reference(const OpCall& call, const OpHost& host) const final;

  // On the host. The reference's dot products are in fp64, and the CPU's kernel brings its own.
  virtual void multiply(const OpCall& call, const OpHost& host, AddDots add_dots) const = 0;
  virtual int slot_rows() const = 0;
  virtual OperandShape table_shape() const = 0;
  virtual std::vector<float> slot_values(const Adapter& adapter) const = 0;

  std::shared_ptr<const LoraLayer> layer;

 protected:
  // Runs so many tasks for each row with an adapter, whose rank is then in whole units.
  void for_each_task(const OpCall& call, const OpHost& host, int tasks,
                     FunctionRef<void(AdapterUse use, int row, int task)> run) const;
  // Block x is a tile. The integers are: the count of tiles, or 0 if they are the outputs'; rank; sums(); terms().
  PortableLaunch launch_tiles(int rows, int blocks_y, int blocks_z) const;
};

// For the examples of both ops.
std::vector<std::shared_ptr<const LoraLayer>> example_lora_layers();

// A GPU takes rows in tiles that share an adapter, or have none and the rank 0. Each is its slot, its rank, its count
// of rows and those rows. There are as many as the worst case needs, so that a graph can replay them, and spare ones
// are all zeros.
int lora_tiles(int rows, int slots);
// Appends the tiles of the step's outputs, and then those of its tokens.
void add_lora_tiles(const Step& step, int slots, std::vector<int32_t>& words);

}  // namespace nybble
