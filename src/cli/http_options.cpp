#include "cli/http_options.h"

#include "base/json_value.h"
#include "base/log.h"
#include "base/strings.h"
#include "options/usage_error.h"
#include "options/values.h"
#include "server/origin.h"

namespace nybble::cli {
namespace {

using options::fail_usage;
using options::trim;

// HTTP drops the white space around a header's value, such as the end of a line that a key was read from.
std::vector<std::string> read_keys(std::vector<std::string> keys) {
  for (std::string& key : keys) key = std::string(trim(key));
  return keys;
}

std::vector<std::string> read_origins(const std::string& list) {
  std::vector<std::string> origins;
  for (const Json& entry : parse_json(list, "--allowed-origins")) {
    if (!entry.is_string()) fail_usage("--allowed-origins must be a JSON list of strings");
    const std::string text(trim(entry.get_ref<const std::string&>()));
    const std::optional<std::string> origin = text == "*" || text == "null" ? text : server::canonical_origin(text);
    if (!origin)
      fail_usage(R"(--allowed-origins takes "*" or origins such as "http://localhost:3000", not "{}")", text);
    origins.push_back(*origin);
  }
  return origins;
}

std::vector<std::string> read_hosts(std::vector<std::string> names) {
  for (std::string& name : names) {
    if (name == "*") continue;
    const std::optional<server::Authority> authority = server::Authority::parse(trim(name));
    // The value is not shown: a list takes every word up to the next flag, which could be a key.
    if (!authority || !authority->port.empty())
      fail_usage("--allowed-hosts takes * or names such as chat.example.com, one a word, with no scheme or port");
    name = authority->host;
  }
  return names;
}

// A flag that asks for TLS must never leave the server in the clear.
std::optional<server::TlsOptions> read_tls(const options::ListenFlags& flags) {
  if (flags.ssl_certfile.empty()) {
    for (const auto& [name, is_given] : {std::pair{"--ssl-keyfile", !flags.ssl_keyfile.empty()},
                                         {"--ssl-ca-certs", !flags.ssl_ca_certs.empty()},
                                         {"--ssl-cert-reqs", flags.ssl_cert_reqs != 0},
                                         {"--ssl-ciphers", !flags.ssl_ciphers.empty()},
                                         {"--enable-ssl-refresh", flags.refreshes_ssl}}) {
      if (is_given) fail_usage("{} needs --ssl-certfile", name);
    }
    return std::nullopt;
  }
  if (flags.ssl_cert_reqs != 0 && flags.ssl_ca_certs.empty())
    fail_usage("--ssl-cert-reqs {} needs --ssl-ca-certs, to check clients' certificates by", flags.ssl_cert_reqs);
  if (flags.ssl_cert_reqs == 0 && !flags.ssl_ca_certs.empty())
    warning("--ssl-ca-certs keeps no client out without --ssl-cert-reqs 2");
  return server::TlsOptions{.certificate_file = flags.ssl_certfile,
                            .key_file = flags.ssl_keyfile,
                            .authorities_file = flags.ssl_ca_certs,
                            .client_certificate = static_cast<server::ClientCertificate>(flags.ssl_cert_reqs),
                            .ciphers = flags.ssl_ciphers,
                            .refreshes = flags.refreshes_ssl};
}

}  // namespace

server::Options http_options(const options::ListenFlags& flags) {
  return {.host = flags.host,
          .port = flags.port,
          .api_keys = read_keys(flags.api_keys),
          .allowed_origins = read_origins(flags.allowed_origins),
          .allowed_hosts = read_hosts(flags.allowed_hosts),
          .header_seconds = flags.header_seconds,
          .drain_seconds = flags.drain_seconds,
          .logs_requests = !flags.disables_access_log,
          .unlogged_paths = split_list(flags.unlogged_paths),
          .tls = read_tls(flags)};
}

}  // namespace nybble::cli
