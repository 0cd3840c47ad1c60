/*
 * The credit window of the rstream protocol, without I/O. Each message is one 32-bit word, which may announce bytes
 * written into the peer's ring and may give credits back. docs/formats/rstream.md has the rules.
 */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/limits.h"

enum {
	WINDOW_SMALLEST = LINK_SMALLEST_WINDOW,
	WINDOW_LARGEST = 1 << 30,
	WINDOW_LONGEST_WRITE = 256 << 10,
	WINDOW_FAREWELL = (1 << 19) - 1, /* a word that no write has */
	WINDOW_UNITS = 64, /* ring bytes come back in whole 64ths of the ring */
	WINDOW_RESERVED = 2, /* credits that data may not use */
	WINDOW_FEWEST_RECEIVES = 8,
	WINDOW_MOST_RECEIVES = 63,
};

struct window {
	uint32_t size;
	/* acked <= sent <= written: the bytes from `sent` on wait for credits, and then leave together. */
	uint64_t written, sent, acked;
	/* credited <= consumed <= received: the peer knows of `credited`. */
	uint64_t received, consumed, credited;
	uint32_t credits, peer_receives; /* messages that we may send, now and at most */
	uint32_t owed, receives; /* receives that the peer has used and not got back, and all of ours */
	bool free_writes; /* a write takes no receive, and so needs no credit */
	bool must_speak, must_listen; /* iWARP lets the accepting end send only after it has received */
	/* A stream with no anchor ends with a farewell behind its last byte. */
	bool leaving, has_left, peer_has_left;
};

struct window_message {
	uint32_t word;
	uint32_t position, length; /* in both rings; the length is 0 in a credit update */
};

bool window_size_is_valid(uint64_t size);
void window_init(struct window *window, uint32_t size, uint32_t receives);
/* Lets messages flow, once the peer has said how many receives it posted. */
void window_open(struct window *window, uint32_t peer_receives);

/* Whether a message is due and has a credit. It counts as sent only after window_commit. */
bool window_next(const struct window *window, struct window_message *message);
void window_commit(struct window *window, const struct window_message *message);
/* Takes a word from the peer, whose receive has been posted again. False, with nothing changed, if it breaks a rule. */
bool window_accept(struct window *window, uint32_t word);

/* Whether the next bytes would leave at once, even if they wrap and so take two writes. */
static inline bool window_is_clear(const struct window *window)
{
	return window->sent == window->written && !window->must_listen &&
	       (window->free_writes || window->credits >= WINDOW_RESERVED + 2);
}

/* Whether so many consumed bytes are worth a message of their own. */
static inline bool window_bytes_are_due(uint32_t size, uint64_t uncredited)
{
	return uncredited >= size / 4;
}
