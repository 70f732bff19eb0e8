#pragma once

// What the leader tells the other ranks: once how to load, and then each step. The Runner encodes and decodes these.

#include <string>

#include "engine/plan.h"

namespace nybble {

// These carry the part of a plan that a follower cannot work out. Its model is left null.
std::string write_plan(const Plan& plan);
Plan read_plan(const std::string& message);

// Both reuse the memory of what they fill.
void write_step(const Step& step, std::string& message);
void read_step(const std::string& message, Step& step);

}  // namespace nybble
