/* Instructions are aligned words, so SVC needs no decoding to be found, and the way back to its number is clear. */
#include <string.h>

#include "scan/sites.h"

enum { WORD = 4, REACH = 256 * WORD };
enum { COMMAND_REGISTER = 1, NUMBER_REGISTER = 8, FIRST_PRESERVED = 19, ZERO_REGISTER = 31 };

static const uint32_t SVC_0 = 0xd4000001;

static uint32_t word_at(const uint8_t *code, size_t offset)
{
	uint32_t word;

	memcpy(&word, code + offset, sizeof word);
	return word;
}

/* MOVZ with no shift. */
static bool is_set(uint32_t word)
{
	return (word & 0x7fe00000) == 0x52800000;
}

/* ORR with the zero register. */
static bool is_copy(uint32_t word)
{
	return (word & 0x7fe0ffe0) == 0x2a0003e0;
}

/* BL and BLR. */
static bool is_call(uint32_t word)
{
	return (word & 0xfc000000) == 0x94000000 || (word & 0xfefff000) == 0xd63f0000;
}

/* B, BR and RET: the next instruction is reached only by a jump or a call. */
static bool is_leave(uint32_t word)
{
	return (word & 0xfc000000) == 0x14000000 || (word & 0xfebff000) == 0xd61f0000;
}

static bool may_change(uint32_t word, unsigned reg)
{
	bool computes = (word & 0x1c000000) == 0x10000000 || (word & 0x0e000000) == 0x0a000000;
	bool transfers = (word & 0x0e000000) == 0x08000000, pair = (word & 0x3e000000) == 0x28000000;
	bool stores =
		pair ? !(word & 0x00400000) : (word & 0x3ee00000) == 0x38000000 || (word & 0x3fc00000) == 0x39000000;

	if (transfers && !stores)
		return (word & 31) == reg || (pair && (word >> 10 & 31) == reg);
	return computes && (word & 31) == reg;
}

static long value_before(const uint8_t *code, size_t offset, unsigned reg)
{
	for (size_t back = WORD; back <= offset && back <= REACH && reg != ZERO_REGISTER; back += WORD) {
		uint32_t word = word_at(code, offset - back);

		if (is_leave(word) || (is_call(word) && reg < FIRST_PRESERVED))
			break;
		if (!may_change(word, reg))
			continue;
		if (is_set(word))
			return word >> 5 & 0xffff;
		if (!is_copy(word))
			break;
		reg = word >> 16 & 31;
	}
	return SITE_UNKNOWN;
}

bool sites_next_aarch64(const uint8_t *code, size_t size, struct site *site)
{
	for (size_t at = site->end; at + WORD <= size; at += WORD) {
		if (word_at(code, at) == SVC_0) {
			*site = (struct site){ at + WORD, value_before(code, at, NUMBER_REGISTER),
					       value_before(code, at, COMMAND_REGISTER) };
			return true;
		}
	}
	return false;
}
