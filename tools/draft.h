/* Replaces a file in one step, so that no reader sees half of it. The functions exit on failure. */
#pragma once

#include <limits.h>
#include <stdio.h>
#include <sys/types.h>

struct draft {
	FILE *out;
	const char *target;
	char path[PATH_MAX];
};

/* Anything but a regular file is left alone. */
void draft_check_target(const char *target);
void draft_begin(struct draft *self, const char *target);
/* The umask applies to the mode. */
void draft_finish(struct draft *self, mode_t mode);
