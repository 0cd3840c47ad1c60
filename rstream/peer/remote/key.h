/* The key file: the secret that hosts share. The format is in docs/formats/key-file.md. */
#pragma once

#include "rstream/base/crypto.h"
#include "rstream/base/reason.h"

#define KEY_LABEL "fabsock-key-1"

enum { KEY_TEXT_SIZE = sizeof KEY_LABEL + 2 * KEY_SIZE + 1, KEY_FILE_LIMIT = 4096, MOST_KEYS = 8 };

struct keyring {
	unsigned count;
	struct key keys[MOST_KEYS];
};

/* Writes a key's line, without a closing NUL. */
void key_format(const struct key *key, char text[KEY_TEXT_SIZE]);
/* Changes *keys only if the text is a key file. Otherwise *line is the first bad one, or 0 for the file as a whole. */
bool key_parse(const void *text, size_t length, struct keyring *keys, unsigned *line);
/* REASON_NONE, or with *keys unchanged REASON_DESCRIPTORS, REASON_MEMORY or one of the reasons about keys. */
enum reason key_read(const char *path, struct keyring *keys, unsigned *line);
