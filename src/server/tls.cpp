#include "server/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <csignal>
#include <system_error>

#include "base/error.h"
#include "base/log.h"

namespace nybble::server {
namespace {

// The oldest of OpenSSL's errors is the cause, and the later ones are its callers'.
std::string openssl_failure() {
  const unsigned long code = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(code)) return std::generic_category().message(ERR_GET_REASON(code));
  const bool is_other_format = (ERR_GET_LIB(code) == ERR_LIB_PEM && ERR_GET_REASON(code) == PEM_R_NO_START_LINE) ||
                               ERR_GET_LIB(code) == ERR_LIB_OSSL_DECODER;
  if (is_other_format) return "it holds none in PEM format";
  const char* reason = ERR_reason_error_string(code);
  return reason == nullptr ? "OpenSSL refuses it" : reason;
}

void load_identity(SSL_CTX* context, const TlsOptions& options) {
  if (SSL_CTX_use_certificate_chain_file(context, options.certificate_file.c_str()) != 1)
    fail("cannot use the certificate of --ssl-certfile {}: {}", options.certificate_file, openssl_failure());

  const bool has_key_file = !options.key_file.empty();
  const std::string& file = has_key_file ? options.key_file : options.certificate_file;
  // OpenSSL would ask the terminal for a passphrase.
  bool is_encrypted = false;
  SSL_CTX_set_default_passwd_cb_userdata(context, &is_encrypted);
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void* asked) {
    if (asked != nullptr) *static_cast<bool*>(asked) = true;
    return -1;
  });
  const bool is_read = SSL_CTX_use_PrivateKey_file(context, file.c_str(), SSL_FILETYPE_PEM) == 1;
  SSL_CTX_set_default_passwd_cb_userdata(context, nullptr);
  if (is_read && SSL_CTX_check_private_key(context) == 1) return;
  const bool is_other_key = is_read || ERR_GET_LIB(ERR_peek_error()) == ERR_LIB_X509;
  std::string cause = openssl_failure();
  if (is_other_key) cause = "it is not the key of the certificate in " + options.certificate_file;
  if (is_encrypted) cause = "it has a passphrase, which `openssl pkey` removes";
  if (has_key_file) fail("cannot use the key of --ssl-keyfile {}: {}", file, cause);
  fail("cannot use a key from --ssl-certfile {}: {}; --ssl-keyfile names another file", file, cause);
}

void ask_for_certificates(SSL_CTX* context, const TlsOptions& options) {
  if (!options.authorities_file.empty() && SSL_CTX_load_verify_file(context, options.authorities_file.c_str()) != 1)
    fail("cannot use the certificates of --ssl-ca-certs {}: {}", options.authorities_file, openssl_failure());
  if (options.client_certificate == ClientCertificate::kNotAsked) return;
  const bool is_required = options.client_certificate == ClientCertificate::kRequired;
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | (is_required ? SSL_VERIFY_FAIL_IF_NO_PEER_CERT : 0), nullptr);
  // Without such a name, OpenSSL fails the handshake of a verified client that resumes its session.
  constexpr std::string_view kName = "nybble";
  SSL_CTX_set_session_id_context(context, reinterpret_cast<const unsigned char*>(kName.data()), kName.size());
}

std::unique_ptr<SSL_CTX, FreeTls> load_context(const TlsOptions& options) {
  ERR_clear_error();
  std::unique_ptr<SSL_CTX, FreeTls> owner(SSL_CTX_new(TLS_server_method()));
  SSL_CTX* context = owner.get();
  if (context == nullptr) fail("cannot start TLS: {}", openssl_failure());
  if (SSL_CTX_get_min_proto_version(context) < TLS1_2_VERSION) SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_CIPHER_SERVER_PREFERENCE);
  // A connection writes what the socket takes of a backlog that may move, and an idle one holds no buffers.
  SSL_CTX_set_mode(context,
                   SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER | SSL_MODE_RELEASE_BUFFERS);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);  // clients resume by tickets, which they keep
  const std::string ciphers = options.ciphers.empty() ? "ECDHE+AESGCM:ECDHE+CHACHA20" : options.ciphers;
  if (SSL_CTX_set_cipher_list(context, ciphers.c_str()) != 1)
    fail("--ssl-ciphers {} names no cipher of TLS 1.2; `openssl ciphers` lists them", ciphers);
  load_identity(context, options);
  ask_for_certificates(context, options);
  return owner;
}

}  // namespace

void FreeTls::operator()(ssl_ctx_st* context) const { SSL_CTX_free(context); }

void FreeTls::operator()(ssl_st* session) const { SSL_free(session); }

TlsContext::TlsContext(TlsOptions options)
    : options_(std::move(options)), stamps_(stamps()), context_(load_context(options_)) {
  std::signal(SIGPIPE, SIG_IGN);  // OpenSSL writes to sockets without MSG_NOSIGNAL
}

TlsSession TlsContext::new_session() const {
  TlsSession session(SSL_new(context_.get()));
  if (!session) throw std::bad_alloc();
  return session;
}

// These follow links, which is how Kubernetes and certbot renew a file.
TlsContext::Stamps TlsContext::stamps() const {
  Stamps times;
  std::error_code absent;
  for (const std::string* file : {&options_.certificate_file, &options_.key_file, &options_.authorities_file})
    times.push_back(std::filesystem::last_write_time(*file, absent));
  return times;
}

void TlsContext::refresh() {
  if (!options_.refreshes || since_look_.seconds() < 1) return;
  since_look_ = {};
  Stamps now = stamps();
  if (now == stamps_) return;
  stamps_ = std::move(now);
  try {
    context_ = load_context(options_);
    notice("the TLS files have changed, and new connections use them");
  } catch (const Error& error) {
    warning("the TLS files have changed, but the old ones stay in use: {}", error.what());
  }
}

}  // namespace nybble::server
