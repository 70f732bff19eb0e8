#include "server/page.h"

namespace nybble::server {

std::map<std::string, HttpResponse> page_files() {
  std::map<std::string, HttpResponse> files;
  const auto add = [&](const char* path, const char* type, const char* text) {
    files[path] = {200,
                   std::string(type) + "; charset=utf-8",
                   text,
                   {{"Content-Security-Policy",
                     "default-src 'none'; connect-src 'self'; script-src 'self'; style-src 'self'; img-src data:; "
                     "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
                    {"X-Content-Type-Options", "nosniff"}}};
  };
  add("/", "text/html",
#include "index.inc"
  );
  add("/page/style.css", "text/css",
#include "style.inc"
  );
  add("/page/api.js", "text/javascript",
#include "api.inc"
  );
  add("/page/chat.js", "text/javascript",
#include "chat.inc"
  );
  add("/page/dom.js", "text/javascript",
#include "dom.inc"
  );
  add("/page/explain.js", "text/javascript",
#include "explain.inc"
  );
  add("/page/load.js", "text/javascript",
#include "load.inc"
  );
  add("/page/main.js", "text/javascript",
#include "main.inc"
  );
  add("/page/markdown.js", "text/javascript",
#include "markdown.inc"
  );
  add("/page/marked.js", "text/javascript",
#include "marked.inc"
  );
  add("/page/pictures.js", "text/javascript",
#include "pictures.inc"
  );
  return files;
}

}  // namespace nybble::server
