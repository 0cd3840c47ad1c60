/* The settings file's syntax (docs/formats/settings-file.md). What the names and values mean is in settings.c. */
#pragma once

#include "rstream/base/common.h"

enum { SETTINGS_FILE_LIMIT = 64 << 10 };

/* A walk through a file's text, which it cuts up in place. Begin with only `next` and `end` set. */
struct settings_file {
	char *next, *end; /* there must be room for one more byte at `end` */
	unsigned line; /* the last that was read, from 1 */
	const char *problem; /* what is wrong with that line, or NULL */
	const char *section; /* the text between the brackets; NULL before the first section */
	const char *name, *value; /* without blanks, quotes and comment */
};

/* Reads the file into a buffer that the next call reuses. Returns 0, or a negative errno: -EFBIG above the limit. */
int settings_file_read(struct settings_file *file, const char *path);
/* Words for what settings_file_read returned. strerror may allocate. */
const char *settings_file_error(int error);

/* Goes on to the next line that sets something. Returns false at the end, and at a line with a `problem`. */
bool settings_file_next(struct settings_file *file);
/* Whether that line is meant for the program of this name. */
bool settings_file_applies(const struct settings_file *file, const char *program);
