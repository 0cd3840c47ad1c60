/*
 * What a writer on a fabric puts into the anchor ahead of its replay, so that a hand-back needs no side connection.
 * docs/formats/control.md has the rules.
 */
#pragma once

#include "rstream/protocol/notice.h"

/* As on the wire, little-endian. */
struct prefix {
	uint64_t tag; /* of the writer's notices; no bytes of a program's begin with it */
	uint32_t flags, reason;
	uint64_t consumed, from, to;
};
