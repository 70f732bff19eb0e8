#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "models/model.h"

namespace nybble {

// A linear layer of the checkpoint, or some of its rows.
struct Part {
  std::string module;
  Scheme scheme;
  LinearPart values;

  int outputs() const { return values.weights->rows(); }
  int inputs() const { return values.weights->columns(); }
  // Only these rows, in this order.
  Part select(const std::vector<int>& rows) const;
  Part with_rows(Range rows) const;
  // A term of the product, cut where cut_unit() allows. The one that starts at 0 keeps the bias.
  Part with_columns(Range columns) const;
};

struct ProjectionStyle {
  Epilogue epilogue = Epilogue::kStore;
  std::optional<RmsNorm> norm;
  Gating gating;
  LinearSlot::Role role = LinearSlot::Role::kBlock;
  std::optional<Routing> routing;
  std::string origin;
};

// Linear layers that read the same input and write side by side. Neighbours of one scheme become one product.
class Projection {
 public:
  // Parts of several schemes fall back to Epilogue::kStore; see epilogue().
  Projection(Model& model, const std::vector<Part>& parts, const ProjectionStyle& style)
      : Projection(model, std::vector<std::vector<Part>>{parts}, style) {}
  // With a routing, the parts of each expert, or none for that of another rank. Experts of one kind of scheme become
  // one bank.
  Projection(Model& model, const std::vector<std::vector<Part>>& members, const ProjectionStyle& style);

  Epilogue epilogue() const { return epilogue_; }
  void apply(const Matrix& input, const Matrix& output, int tokens) const;

 private:
  struct Product {
    const LinearSlot* slot;
    Range columns;
  };

  void add_products(Model& model, const std::vector<std::vector<Part>>& members, Range parts,
                    const ProjectionStyle& style);

  std::vector<Product> products_;
  Epilogue epilogue_ = Epilogue::kStore;
};

}  // namespace nybble
