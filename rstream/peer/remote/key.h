/* The key file: the secret that hosts share. The format is in docs/formats/key-file.md. */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/reason.h"

#define KEY_LABEL "fabsock-key-1"

enum { KEY_SIZE = 32, KEY_TEXT_SIZE = sizeof KEY_LABEL + 2 * KEY_SIZE + 1, KEY_FILE_LIMIT = 1024 };

struct key {
	uint8_t bytes[KEY_SIZE];
};

/* Writes the file's one line, without a closing NUL. */
void key_format(const struct key *key, char text[KEY_TEXT_SIZE]);
/* Changes *key only if the text is a key file. */
bool key_parse(const void *text, size_t length, struct key *key);
/* REASON_NONE, or _NO_KEY, _OPEN_KEY, _BAD_KEY or _DESCRIPTORS with *key unchanged. */
enum reason key_read(const char *path, struct key *key);
