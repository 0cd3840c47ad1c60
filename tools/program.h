/* Tells from its files whether a preloaded library can reach a program. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

enum obstacle {
	OBSTACLE_NONE,
	OBSTACLE_GO,
	OBSTACLE_STATIC,
	OBSTACLE_MUSL,
	OBSTACLE_32_BIT,
	OBSTACLE_SETUID,
	OBSTACLE_INLINE,
	OBSTACLE_COUNT
};

/* One word; the rest of a sentence about the program; and what to do. Each is NULL for OBSTACLE_NONE. */
const char *obstacle_name(enum obstacle obstacle);
const char *obstacle_words(enum obstacle obstacle);
const char *obstacle_remedy(enum obstacle obstacle);

/* These look `name` up in PATH. The second returns what is in the way, as the rest of a sentence, or NULL. */
bool program_find(const char *name, char path[PATH_MAX]);
const char *program_obstacle(const char *name, bool rewrite);

struct reach {
	bool known; /* false if the process has ended, or may not be read */
	bool preloaded, rewritten;
	enum obstacle obstacle;
	char object[64]; /* with OBSTACLE_INLINE: the name of the file, in any bytes */
};

/* For a running process. It reads the code of each file that the process has loaded, but only once for all. */
struct reach program_reach(pid_t pid);
