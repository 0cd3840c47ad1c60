/* What an epoch knows of its link. */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/reason.h"

enum link_state {
	LINK_CONNECTING,
	LINK_UP,
	LINK_DOWN, /* failed or closed by the peer; what has arrived can still be read */
	LINK_CORRUPT, /* the peer broke the protocol */
};

/* The link as it was last seen. Offsets count from its start. */
struct link_view {
	uint64_t written, acked, received, consumed;
	uint32_t window;
	enum link_state state;
	enum reason failure; /* why it is down, or has frozen by itself */
	bool durable; /* all that the peer writes arrives even if it dies; on a link that is down, all has */
	bool tx_frozen; /* takes no more of our bytes */
	bool rx_sealed; /* takes no more of the peer's, so `received` is final */
	bool rx_frozen; /* no longer tells the peer what we consume */
};
