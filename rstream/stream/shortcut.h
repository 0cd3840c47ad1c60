/*
 * The upgrade toward a known peer on this host, made by the program's own threads between two of their calls.
 *
 * The end that connected posts a wish (peer/wishes.h) and goes on in the kernel. The end that accepted finds it after a
 * call of its own, engages on a spare link (peer/spares.h), and answers. The first end finds the answer after its next
 * call, and engages too. Until then it is, to the epoch, an end that is slow to say anything.
 *
 * With the stream's lock, except where a comment says otherwise.
 */
#pragma once

#include "rstream/base/reason.h"
#include "rstream/policy/lifetimes.h"

struct stream;

struct shortcut {
	_Atomic uint64_t look_at; /* the heat at which shortcut_look is due */
	_Atomic uint64_t last_look;
	uint64_t wished; /* with which peers, as bits */
	uint64_t counted; /* the heat that its service's history has */
	uint32_t ended_before; /* how many of its service's streams, when it was young */
	struct thresholds when;
	_Atomic bool identified; /* the anchor's tuple is known, and leads to this host */
	bool searched, taken;
	_Atomic uint8_t forced_looks; /* in tests */
};

void shortcut_init(struct stream *stream);
/* No lock, no guard: after a call in the kernel, once `look_at` is reached. It keeps errno. */
void shortcut_look(struct stream *stream, uint64_t kernel_calls);
/* No lock, no guard; for FABSOCK_TEST_SHORTCUT. Looks at once, and is false when it is time for a search instead. */
bool shortcut_force(struct stream *stream, uint64_t kernel_calls);
/* Takes back the stream's wish, and declines any answer. */
void shortcut_withdraw(struct stream *stream, enum reason reason);
/* Takes its socket out of the set of proofs, unless a search, a wish or an answer still needs it there. */
void shortcut_withdraw_proof(struct stream *stream);
/* An epoch has ended in a way that says nothing against the next. */
void shortcut_renew(struct stream *stream);
/* Before its link is closed, and at the program's close. */
void shortcut_leave_link(struct stream *stream);
void shortcut_close(struct stream *stream);

/* The rest is for an engaged stream. Learns the handle of a peer that has taken our answer. */
void shortcut_find_handle(struct stream *stream);
/* Wakes the peer's readers for our notice. True if that is enough, so that no message is needed. */
bool shortcut_tell(struct stream *stream);
/* The service thread watches it from now on. */
void shortcut_note_watched(struct stream *stream);
/* Service thread only: leaves a link that the peer has not come to. Returns when to call again. */
uint64_t shortcut_attend(struct stream *stream, uint64_t now);
/* In a fork child. */
void shortcut_forget(void);
