/* What one end of a carrier without connections tells the other, in a trunk message (docs/formats/rdm.md). */
#pragma once

#include <stdint.h>

enum { CARD_VERSION = 1, CARD_NAME_SIZE = 96 };

struct card {
	uint8_t version; /* 0 in a message that has no card */
	uint8_t receives, window_bits, name_length;
	uint32_t longest; /* the size of each receive */
	uint32_t protocol, address_format; /* libfabric's numbers */
	uint8_t name[CARD_NAME_SIZE]; /* from fi_getname */
};
