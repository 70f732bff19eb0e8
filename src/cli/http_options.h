#pragma once

// Makes the HTTP server's options of the flags, for `nybble serve`. Keys, origins and hosts are brought into the form
// that requests are compared with, and a value that could never match is a usage error.

#include "options/serve_command.h"
#include "server/options.h"

namespace nybble::cli {

server::Options http_options(const options::ListenFlags& flags);

}  // namespace nybble::cli
