/* Which peers are tried when FABSOCK_NETWORKS is not set. */
#pragma once

#include "rstream/base/reason.h"
#include "rstream/base/tuple.h"

/* REASON_NONE if the peer is on a directly connected network, or else REASON_NETWORK or REASON_DESCRIPTORS. */
enum reason route_check_direct(const struct tuple *anchor);
