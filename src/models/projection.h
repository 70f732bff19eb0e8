#pragma once

#include <optional>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "models/model.h"

namespace nybble {

RmsNorm read_norm(Checkpoint& checkpoint, const std::string& module, int size, float epsilon);

// Linear layers that read the same input and write side by side. Neighbours of one scheme become one product.
class Projection {
 public:
  // Parts of several schemes fall back to Epilogue::kStore; see epilogue().
  Projection(Model& model, Checkpoint& checkpoint, const std::vector<Module>& modules, bool biased, Epilogue epilogue,
             const std::optional<RmsNorm>& norm = std::nullopt);

  Epilogue epilogue() const { return slots_.front()->layer.problem.epilogue; }
  void apply(const Matrix& input, const Matrix& output, int rows) const;

 private:
  std::vector<LinearSlot*> slots_;
};

}  // namespace nybble
