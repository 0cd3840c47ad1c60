/* Tells from its file whether a preloaded library can reach a program. */
#pragma once

/* Looks `name` up in PATH. Returns what is in the way, as the rest of a sentence about the program, or NULL. */
const char *program_obstacle(const char *name);
