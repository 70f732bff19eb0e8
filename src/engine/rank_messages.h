#pragma once

// What the leader tells the other ranks: once how to load, and then each step, adapter and stage of an encoder. The
// Runner and the EncoderTeam encode and decode these.

#include <string>

#include "engine/plan.h"

namespace nybble {

// These carry the part of a plan that a follower cannot work out. Its model is left null.
std::string write_plan(const Plan& plan);
Plan read_plan(const std::string& message);

// Of any later message that is not empty.
enum class MessageKind : uint8_t { kStep, kEncode, kAdapter };
MessageKind kind_of(const std::string& message);

using EncoderInputs = std::vector<std::shared_ptr<const EncoderInput>>;
// Asks for an encoder's next stage, or with inputs for its first.
std::string write_encoding(const EncoderInputs& batch);
EncoderInputs read_encoding(const std::string& message);

// An adapter, and the slot that it goes to.
std::string write_adapter(int slot, const Adapter& adapter);
std::pair<int, Adapter> read_adapter(const std::string& message);

// Both reuse the memory of what they fill.
void write_step(const Step& step, std::string& message);
void read_step(const std::string& message, Step& step);

}  // namespace nybble
