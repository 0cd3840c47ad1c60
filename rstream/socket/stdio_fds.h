/* The descriptor numbers that stdio may use. These need neither the guard nor a lock. */
#pragma once

#include <stdbool.h>

/* A FILE keeps its number whatever is put there later, and stdio uses it past our sight. Negative ones are ignored. */
void stdio_fds_add(int fd);
void stdio_fds_remove(int fd);
bool stdio_fds_include(int fd);
