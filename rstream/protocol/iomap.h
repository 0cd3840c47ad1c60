/* What riowrite sends, and which memory that may reach. Little-endian; docs/formats/iomap.md describes it. */
#pragma once

#include "rstream/base/common.h"

enum { IOMAP_TOKEN_SIZE = 16, IOMAP_LONGEST_WRITE = 4 << 20 };
/* Each direction has a side stream of its own. */
enum iomap_lane { LANE_TO_SERVER, LANE_TO_CLIENT, LANES };

/* From the end that accepted, on the control channel. */
struct iomap_invitation {
	uint8_t address[16]; /* IPv4 is mapped */
	uint16_t port; /* 0 while there is no invitation */
	uint8_t calls[LANES][IOMAP_TOKEN_SIZE], answers[LANES][IOMAP_TOKEN_SIZE];
};

/* Its bytes follow it. */
struct iomap_request {
	uint64_t offset;
	uint32_t length, zero;
};

enum iomap_outcome { IOMAP_PLACED, IOMAP_UNMAPPED, IOMAP_FAULT, IOMAP_OUTCOMES };

struct iomap_reply {
	uint32_t placed, outcome;
};

struct iomap_region {
	char *memory;
	uint64_t offset, size;
	bool writable; /* by the peer */
};

struct iomap_regions {
	struct iomap_region *items;
	size_t count;
};

bool iomap_request_is_valid(const struct iomap_request *request);
bool iomap_reply_is_valid(const struct iomap_reply *reply, uint32_t length);
/* Takes the same time whatever the tokens are. */
bool iomap_tokens_match(const uint8_t *first, const uint8_t *second);

/* 0 if the region may join them, with at most `limit` writable ones; else a negative errno. */
int iomap_admit(const struct iomap_regions *regions, const struct iomap_region *region, unsigned limit);
/* Where the peer's byte at `offset` goes, or NULL. Cuts *length to what that region has left. */
char *iomap_locate(const struct iomap_regions *regions, uint64_t offset, size_t *length);
/* False if no region is exactly this memory. */
bool iomap_remove(struct iomap_regions *regions, const void *memory, size_t size);
