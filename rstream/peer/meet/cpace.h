/* CPace on ristretto255 and SHA-512, with an initiator and a responder (draft-irtf-cfrg-cpace). No I/O. */
#pragma once

#include "rstream/base/common.h"

enum { CPACE_ELEMENT_SIZE = 32, CPACE_KEY_SIZE = 64, CPACE_LONGEST_INPUT = 64 };

struct cpace_scalar {
	uint8_t bytes[CPACE_ELEMENT_SIZE];
};

struct cpace_point {
	uint8_t bytes[CPACE_ELEMENT_SIZE];
};

/* At most CPACE_LONGEST_INPUT bytes. */
struct cpace_input {
	const void *bytes;
	size_t length;
};

/* One party's message. */
struct cpace_share {
	const struct cpace_point *point;
	struct cpace_input data;
};

/* Must have returned true before the rest is called. */
bool cpace_load(void);

/* Makes a scalar of random bytes. */
void cpace_clamp(struct cpace_scalar *scalar);
struct cpace_point cpace_generator(struct cpace_input password, struct cpace_input channel, struct cpace_input session);
/* With no point, multiplies the group's base. False for an invalid point, and when the product is the neutral one. */
bool cpace_multiply(struct cpace_point *product, const struct cpace_scalar *scalar, const struct cpace_point *point);
/* The intermediate session key, from the product of one's scalar and the other's point. */
void cpace_key(uint8_t key[CPACE_KEY_SIZE], struct cpace_input session, const struct cpace_point *product,
	       struct cpace_share initiator, struct cpace_share responder);
