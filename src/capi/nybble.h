/* nybble's C API. Strings are UTF-8. No call aborts, throws, or changes the handling of signals.
 *
 * A process may hold any number of engines. Any thread may start replies, which then share the engine's steps; one
 * reply is for one thread at a time. */

#ifndef NYBBLE_H
#define NYBBLE_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)
/* NOLINTBEGIN(modernize-use-using,readability-identifier-naming): this is C. */

typedef struct nybble_engine nybble_engine;
typedef struct nybble_reply nybble_reply;

/* Errors are negative. */
typedef enum nybble_status {
  NYBBLE_OK = 0,
  NYBBLE_END = 1,            /* the reply has no more text */
  NYBBLE_TIMEOUT = 2,        /* nothing yet; ask again */
  NYBBLE_INVALID = -1,       /* a wrong argument, flag or request */
  NYBBLE_OUT_OF_MEMORY = -2, /* the engine can still be used */
  NYBBLE_FAILED = -3
} nybble_status;

typedef struct nybble_message {
  const char* role;
  const char* content;
} nybble_message;

const char* nybble_version(void);
/* The cause of this thread's last error, valid until its next one. */
const char* nybble_last_error(void);

/* Loads a directory or a Hugging Face id. `flags` are those of `nybble serve`, ending in NULL, and may be NULL. */
nybble_status nybble_engine_open(const char* model, const char* const* flags, nybble_engine** engine);
/* The model is unloaded once its last reply is closed too. Takes NULL. */
void nybble_engine_close(nybble_engine* engine);

/* Each starts a reply and returns at once. `fields` is NULL, or a JSON object of the other fields of a request to
 * /v1/completions or /v1/chat/completions. It may hold "prompt" or "messages" if that argument is NULL. */
nybble_status nybble_complete(nybble_engine* engine, const char* prompt, const char* fields, nybble_reply** reply);
nybble_status nybble_chat(nybble_engine* engine, const nybble_message* messages, size_t count, const char* fields,
                          nybble_reply** reply);

/* Both wait for up to `timeout_ms`, or without limit if it is negative. The text ends in a zero byte, and is valid
 * until the next call on this reply. `size` may be NULL. */
/* The next piece of the first choice's answer, in whole characters. */
nybble_status nybble_reply_read(nybble_reply* reply, int timeout_ms, const char** text, size_t* size);
/* The whole response as the server would send it, with reasoning, tool calls and usage. */
nybble_status nybble_reply_json(nybble_reply* reply, int timeout_ms, const char** text, size_t* size);
/* Cancels the reply if it has not ended. Takes NULL. */
void nybble_reply_close(nybble_reply* reply);

/* NOLINTEND(modernize-use-using,readability-identifier-naming) */
#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
