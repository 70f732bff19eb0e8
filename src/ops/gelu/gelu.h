#pragma once

// GELU, value by value: the activation of encoders' MLPs, which have no gate. It may work in place.

#include "ops/portable_op.h"

namespace nybble {

struct GeluOp : PortableOp {
  enum class Form { kErf, kTanh };

  explicit GeluOp(Form own) : form(own) {}

  std::string_view name() const override { return "gelu"; }
  std::string describe() const override { return form == Form::kTanh ? "by tanh" : "by erf"; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  Form form;
};

}  // namespace nybble
