/*
 * The traffic class for the next RDMA connection to each host. libfabric has no way to pass one down, so
 * verbs_shim.c asks for it here. The service thread sets it before the connection is made.
 */
#pragma once

#include <sys/socket.h>

#include "rstream/base/tuple.h"

void traffic_class_set(const struct tuple *anchor, uint8_t value);
/* 0 if none was set. */
uint8_t traffic_class_of(const struct sockaddr *peer);
