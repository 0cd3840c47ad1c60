/* What `fabsock bench` ends with: a Markdown table that compares each transport with the kernel. */
#pragma once

#include <sys/socket.h>

#include "rstream/base/settings.h"
#include "tools/measure.h"

struct summary_row {
	char path[TRANSPORT_NAME_SIZE];
	bool offered;
	struct measurement result;
};

/* The first row is the kernel's. `local` is this end's address. */
void summary_print(const struct summary_row *rows, unsigned count, const struct sockaddr_storage *local);
