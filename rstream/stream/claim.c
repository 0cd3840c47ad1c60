#include "rstream/stream/claim.h"

#include <errno.h>
#include <linux/futex.h>

#include "rstream/base/guard.h"
#include "rstream/wait/sleep.h"

enum { SHUTS_READING = SHUT_RD + 1, SHUTS_WRITING = SHUT_WR + 1 };

_Static_assert((SHUTS_READING | SHUTS_WRITING) == SHUT_RDWR + 1, "one more than shutdown's argument is a set of bits");

static bool is_claimed(const struct stream *stream)
{
	return !(load_relaxed(&stream->kernel_calls) & CALLS_UNCLAIMED);
}

/* Returns whether the stream is claimed now. */
static bool conclude(struct stream *stream, enum share_claim claim)
{
	if (claim == SHARE_STILL_OWNED)
		return false;
	if (claim == SHARE_BYTES_LOST)
		anchor_abort(stream->anchor.fd, false);
	share_catch_up(&stream->share, stream->anchor.fd);
	stream->kernel_calls &= ~CALLS_UNCLAIMED;
	return true;
}

static bool claim_at_once(struct stream *stream)
{
	return conclude(stream, share_claim_until(&stream->share, 0));
}

/* We set a flag and then look again; the owner lets go and then loads the flag. So one of us acts on it. */
bool claim_briefly(struct stream *stream)
{
	check_held(&stream->lock);
	if (likely(is_claimed(stream)) || conclude(stream, share_claim_briefly(&stream->share)))
		return true;
	stream->share.cell->refused = true;
	return claim_at_once(stream);
}

bool claim_for_shutdown(struct stream *stream, int how)
{
	if (claim_briefly(stream))
		return true;
	stream->share.cell->shutdowns |= how + 1;
	claim_at_once(stream);
	return false;
}

static void sleep_while_owned(struct stream *stream, uint64_t deadline)
{
	_Atomic uint32_t *ownership = &stream->share.cell->ownership;
	long call[7] = { SYS_futex, (long)ownership, FUTEX_WAIT, *ownership, (long)&guard.timeout };

	if (call[3] == OWNERSHIP_NONE)
		return;
	stream->waiting.holds++;
	unlock(&stream->lock);
	sleep_in_call(call, least(deadline, clock_now() + SHARE_RETRY), stream_cancel_hold, stream);
	lock(&stream->lock);
	stream_let_go(stream);
}

int claim_for_transfer(struct stream *stream, struct transfer *transfer)
{
	check_held(&stream->lock);
	if (likely(is_claimed(stream)) || claim_at_once(stream))
		return 0;
	stream_read_options(stream);
	if (!transfer_may_wait(stream, transfer))
		return claim_briefly(stream) ? 0 : -EAGAIN;

	uint64_t deadline = transfer_deadline(stream, transfer);

	/* The kernel's own call would begin the timeout afresh. */
	transfer->waited = deadline != NEVER;
	do {
		if (!clock_left(deadline))
			return -EAGAIN;
		sleep_while_owned(stream, deadline);
		if (stream->closed)
			return -EBADF;
		if (guard.interrupted)
			return guard.interrupted == INTERRUPT_RESTART && deadline == NEVER ? -ERESTART : -EINTR;
	} while (!is_claimed(stream) && !claim_at_once(stream));
	return 0;
}
