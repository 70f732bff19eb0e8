#pragma once

// Declares to CLI11 the flags that choose a model and a device. The commands and `serve` share these declarations, so a
// flag means the same everywhere.

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "options/model_options.h"

namespace nybble::options {

// A positive number of tokens or rows.
const CLI::Validator& count();
std::string lower(const std::string& text);

// One that `app` has. CLI11's own search by name, in needs() and excludes() too, ends the process if it cannot
// allocate.
CLI::Option* option_named(CLI::App& app, const std::string& name);

// Makes an empty value an error for every flag that `app` and its commands have. Call it just before parsing `words`.
void refuse_empty_values(CLI::App& app, const std::vector<std::string>& words);

// The flags of every command that loads a model.
void add_model_options(CLI::App& command, ModelOptions& options);

// More of them, for `serve` and `explain`.
void add_pooling_options(CLI::App& command, ModelOptions& options);
// For those two and `bench`.
void add_lora_options(CLI::App& command, ModelOptions& options);

// Parts of the first, for commands that need less.
CLI::Option* add_source_options(CLI::App& command, ModelOptions& options);  // returns --quantization
void add_device_options(CLI::App& command, ModelOptions& options);
void add_threads_and_rounding(CLI::App& command, ModelOptions& options);

}  // namespace nybble::options
