/*
 * A NAT rule may send a connection to a sidecar in the same network namespace. The two sockets then have different
 * addresses, and only a packet that has passed the rule proves which two belong together. Reading one back touches the
 * program's socket, so these say whether that is worth it. They are hints, and prove nothing. Service thread only.
 */
#pragma once

#include "rstream/peer/local.h"

/* For a socket whose peer was not found under its own addresses. `since` is a time at which it was open. */
bool redirection_is_likely(const struct local_socket *ours, bool connector, uint64_t since);
