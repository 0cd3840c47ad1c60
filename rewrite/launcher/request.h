/*
 * Asks the launcher to run a program: it is started in the program's place, with the same arguments and one more
 * variable. Nothing here allocates, so a vfork child may use it.
 */
#pragma once

#include <limits.h>

#include "rewrite/launcher/layout.h"
#include "rstream/base/settings.h"

/* What the launcher does with a program that it cannot rewrite. LAUNCH_VARIABLE has this letter, and then the path. */
enum launch_failure { LAUNCH_QUIETLY = 'q', LAUNCH_WITH_WARNING = 'w', LAUNCH_NEVER = 'n' };

enum { LAUNCH_REQUEST_SIZE = sizeof LAUNCH_VARIABLE + 2 + PATH_MAX };

/* Opens the file and reads its headers. Returns NULL and the descriptor, or else what keeps the launcher from it. */
const char *launch_open(const char *path, struct layout *layout, int *fd);
/* Writes the entry for the environment. False unless the file is a Go program that the launcher can map. */
bool launch_request(char entry[LAUNCH_REQUEST_SIZE], const char *path, enum launch_failure failure);
/* The launcher's path, or NULL if it is missing. The first call finds it. */
const char *launch_program(void);
