/* The connection data that each end of a fabric link sends with its request or its acceptance. */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/limits.h"

enum { GREETING_VERSION = 1, GREETING_SIZE = 44, GREETING_TOKEN_SIZE = FABRIC_TOKEN_SIZE };

struct greeting {
	bool trailing_send; /* this end cannot use CQ data, so a send follows each write */
	bool free_writes; /* a write to this end takes no receive */
	bool one_way; /* each direction has a connection of its own */
	bool returning; /* of those two, this is the one on which the accepting end sends */
	uint8_t receives;
	uint32_t window;
	uint32_t tag; /* names the link in the upper half of 8 bytes of CQ data */
	uint64_t ring_address, ring_key;
	uint8_t token[GREETING_TOKEN_SIZE];
};

/* What the greetings of a link must hold, so that each end knows the other. Each is good for one connection. */
struct link_proofs {
	uint8_t requests[2][GREETING_TOKEN_SIZE]; /* by the greeting's `returning` */
	uint8_t answer[GREETING_TOKEN_SIZE];
};

void greeting_encode(const struct greeting *greeting, uint8_t bytes[GREETING_SIZE]);
/* Returns 0, -EPROTONOSUPPORT for another version, or -EPROTO. Padding, which InfiniBand adds, is ignored. */
int greeting_decode(struct greeting *greeting, const uint8_t *bytes, size_t length);
/* Takes the same time wherever the tokens differ. */
bool greeting_has_token(const struct greeting *greeting, const uint8_t token[GREETING_TOKEN_SIZE]);
