/* The connection data that each end of a fabric link sends with its request or its acceptance. */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/limits.h"

enum { GREETING_VERSION = 1, GREETING_SIZE = 44, GREETING_TOKEN_SIZE = FABRIC_TOKEN_SIZE };

struct greeting {
	bool trailing_send; /* this end cannot use CQ data, so a send follows each write */
	uint8_t receives;
	uint32_t window;
	uint32_t tag; /* names the link in the upper half of 8 bytes of CQ data */
	uint64_t ring_address, ring_key;
	uint8_t token[GREETING_TOKEN_SIZE];
};

void greeting_encode(const struct greeting *greeting, uint8_t bytes[GREETING_SIZE]);
/* Returns 0, -EPROTONOSUPPORT for another version, or -EPROTO. Padding, which InfiniBand adds, is ignored. */
int greeting_decode(struct greeting *greeting, const uint8_t *bytes, size_t length);
/* Takes the same time wherever the tokens differ. */
bool greeting_has_token(const struct greeting *greeting, const uint8_t token[GREETING_TOKEN_SIZE]);
