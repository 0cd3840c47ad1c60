/* The descriptor numbers that stdio may use. These need neither the guard nor a lock. */
#pragma once

#include <stdbool.h>

/* A FILE keeps its number whatever is put there later, and stdio uses it past our sight. Negative ones are ignored. */
void numbers_add_file(int fd);
void numbers_remove_file(int fd);
bool numbers_used_by_stdio(int fd);
