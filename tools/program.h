/* Tells from its file whether a preloaded library can reach a program. */
#pragma once

#include <stdbool.h>

/* Looks `name` up in PATH. Returns what is in the way, as the rest of a sentence about the program, or NULL. */
const char *program_obstacle(const char *name);
/* Such a one is out of reach even when it has loaded the library. */
bool program_is_go(const char *path);
