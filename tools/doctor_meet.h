/* What `fabsock doctor` finds out about FABSOCK_MEET, which must be set. */
#pragma once

#include <stdbool.h>

struct meet_finding {
	bool problem;
	const char *words; /* to follow the folder's path */
	const char *remedy; /* NULL when all is well */
};

struct meet_finding doctor_meet(void);
