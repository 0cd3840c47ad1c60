/* Values as people type them. Nothing here allocates or depends on the locale. */
#pragma once

#include "rstream/base/common.h"

enum { ITEM_SIZE = 80 };

/*
 * Copies the next item of a list in lower case, and returns false after the last. Commas and blanks divide items, but
 * blanks around "-", ":" and "/" and after "!" do not. An item that is too long ends in "...".
 */
bool parse_item(const char **list, char item[ITEM_SIZE]);
/* Copies a value that is no list in lower case, without blanks at its ends or before a unit. */
void parse_word(const char *text, char word[ITEM_SIZE]);
bool parse_is_blank(char character);
/* Whether the first `length` bytes of the text spell the name, in any letter case and with "-" for "_". */
bool parse_is_name(const char *text, size_t length, const char *name);

/* These take a whole item or word. */
bool parse_number(const char *text, uint64_t limit, uint64_t *number);
/* Bytes, or with K, M, G or T for the powers of 1024. */
bool parse_size(const char *text, uint64_t *bytes);
bool parse_switch(const char *text, bool *on);
/* "80" or "8000-8999". */
bool parse_ports(const char *text, uint16_t *first, uint16_t *last);

/* Such a path means something else in each process, and after an exec. */
bool path_is_of_process(const char *path);
