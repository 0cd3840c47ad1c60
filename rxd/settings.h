/* The provider's settings, FI_FABSOCK_RXD_*. */
#pragma once

#include <rdma/fabric.h>
#include <rdma/providers/fi_prov.h>

struct rxd_settings {
	int window, retries, spin_count, peer_limit, packet_size;
	char carrier[FI_NAME_MAX]; /* a provider's name; empty for our own UDP sockets */
};

extern struct fi_provider rxd_provider;

void rxd_settings_define(void);
/* Fails, with a warning in libfabric's log, on a value that is out of range. */
int rxd_settings_read(struct rxd_settings *settings);
