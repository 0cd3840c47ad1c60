/* What is known of a descriptor number apart from the table. It needs neither the guard nor a lock. */
#pragma once

#include <stdbool.h>

/* A FILE keeps its number whatever is put there later, and stdio uses it past our sight. Negative ones are ignored. */
void numbers_add_file(int fd);
void numbers_remove_file(int fd);
bool numbers_used_by_stdio(int fd);

/* For a listener that is not in the table. The kernel is asked once, until the number is forgotten. */
bool numbers_is_tcp(int fd);
void numbers_note_not_tcp(int fd);
void numbers_forget(unsigned first, unsigned last);
