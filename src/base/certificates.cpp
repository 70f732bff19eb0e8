#include "base/certificates.h"

#include <curl/curl.h>

#include "base/machine.h"

namespace nybble {
namespace {

std::string system_bundle(const std::filesystem::path& root) {
  for (const char* name : {
           "etc/ssl/certs/ca-certificates.crt",                 // Debian, Ubuntu, Arch, Alpine
           "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Red Hat, Fedora, Amazon Linux
           "etc/pki/tls/certs/ca-bundle.crt",                   // its older name
           "etc/ssl/ca-bundle.pem",                             // SUSE
           "etc/ssl/cert.pem",                                  // OpenSSL's own
       }) {
    std::error_code absent;
    if (const uintmax_t size = std::filesystem::file_size(root / name, absent); !absent && size > 0) return root / name;
  }
  return "";
}

}  // namespace

Certificates Certificates::find(const std::filesystem::path& root) {
  Certificates found;
  found.file = environment_variable("CURL_CA_BUNDLE")
                   .value_or(environment_variable("SSL_CERT_FILE").value_or(system_bundle(root)));
  found.folder = environment_variable("SSL_CERT_DIR").value_or("");
  return found;
}

void Certificates::apply_to(void* curl) const {
  if (!file.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, file.c_str());
    curl_easy_setopt(curl, CURLOPT_PROXY_CAINFO, file.c_str());
  }
  if (!folder.empty()) curl_easy_setopt(curl, CURLOPT_CAPATH, folder.c_str());
}

}  // namespace nybble
