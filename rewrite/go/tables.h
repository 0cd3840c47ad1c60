/* Reads the table of functions that Go's runtime keeps for itself, and so no stripping removes. Pure. */
#pragma once

#include <stddef.h>

#include "rewrite/image.h"

/* The releases, 1.N, whose runtime has been tried. docs/rewriting.md states them too. */
enum { GO_OLDEST = 19, GO_NEWEST = 26 };

/* How the build information begins. The linker puts it into writable data. */
#define GO_BUILD_MARK "\xff Go buildinf:"

struct go_tables {
	struct code text;
	const struct go_entry *entries; /* sorted by address, with one more that ends the last */
	size_t count;
	const uint8_t *records;
	size_t records_size;
	const char *names;
	size_t names_size;
};

enum go_verdict { GO_ABSENT, GO_UNKNOWN /* another release, or damaged */, GO_FOUND };

/* The image has been relocated. */
enum go_verdict go_tables_find(struct go_tables *tables, const struct dl_phdr_info *image);

struct go_function {
	struct code code; /* with the padding after it */
	const char *name;
};

/* The function at an address within the text. False if there is none, or the table is damaged there. */
bool go_tables_function(const struct go_tables *tables, const uint8_t *address, struct go_function *function);
