#pragma once

// The chat page at /: the files of page/ and the Markdown library, which the build puts into the program. server.cpp
// serves them.

#include <map>

#include "server/http.h"

namespace nybble::server {

// By path.
std::map<std::string, HttpResponse> page_files();

}  // namespace nybble::server
