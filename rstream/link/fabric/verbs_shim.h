/* What the loader tells verbs_shim.c, in the module libfabsock_verbs.so. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

#define VERBS_SHIM_SYMBOL "fabsock_verbs_host"

struct verbs_host {
	bool (*is_our_call)(void); /* and not the program's own use of libfabric */
	uint8_t (*traffic_class)(const struct sockaddr *peer);
	/* A device was opened, and `before` is NULL; or one is closed, and `after` is. */
	void (*note_device)(void *before, void *after);
};
