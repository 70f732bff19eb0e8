/* Streams the answer to one question. Usage: chat MODEL QUESTION */

#include <nybble.h>
#include <stdio.h>

int main(int argc, char** argv) {
  if (argc != 3) {
    fputs("usage: chat MODEL QUESTION\n", stderr);
    return 2;
  }
  const char* flags[] = {"--max-model-len", "2048", NULL};
  const nybble_message question = {"user", argv[2]};
  nybble_engine* engine = NULL;
  nybble_reply* reply = NULL;
  const char* text = NULL;

  nybble_status status = nybble_engine_open(argv[1], flags, &engine);
  if (status == NYBBLE_OK)
    status = nybble_chat(engine, &question, 1, "{\"temperature\": 0, \"max_tokens\": 64}", &reply);
  while (status == NYBBLE_OK && (status = nybble_reply_read(reply, -1, &text, NULL)) == NYBBLE_OK) {
    fputs(text, stdout);
    fflush(stdout);
  }
  if (status == NYBBLE_END) {
    putchar('\n');
  } else {
    fprintf(stderr, "error: %s\n", nybble_last_error());
  }
  nybble_reply_close(reply);
  nybble_engine_close(engine);
  return status == NYBBLE_END ? 0 : 1;
}
