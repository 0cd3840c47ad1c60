#include "rstream/stream/claim.h"

#include <errno.h>
#include <linux/futex.h>

#include "rstream/base/guard.h"
#include "rstream/base/sys.h"
#include "rstream/wait/sleep.h"

enum { SHUTS_READING = SHUT_RD + 1, SHUTS_WRITING = SHUT_WR + 1 };

_Static_assert((SHUTS_READING | SHUTS_WRITING) == SHUT_RDWR + 1, "one more than shutdown's argument is a set of bits");

static bool is_claimed(const struct stream *stream)
{
	return !(load_relaxed(&stream->kernel_calls) & CALLS_UNCLAIMED);
}

static void make_owed_shutdown(const struct stream *stream)
{
	const struct share_cell *cell = stream->share.cell;
	int owed = cell ? cell->shutdowns : 0;

	if (owed)
		sys(shutdown, stream->anchor.fd, owed - 1);
}

/* Setting these options, even to what they are, has the kernel wake whoever watches for what is ready. */
static void give_edges(int fd)
{
	static const int options[][2] = { { IPPROTO_TCP, TCP_NOTSENT_LOWAT }, { SOL_SOCKET, SO_RCVLOWAT } };

	for (size_t i = 0; i < ARRAY_LENGTH(options); i++) {
		int value = 0;

		if (sys(getsockopt, fd, options[i][0], options[i][1], &value, &(socklen_t){ sizeof value }) == 0)
			sys(setsockopt, fd, options[i][0], options[i][1], &value, sizeof value);
	}
}

void claim_catch_up(struct stream *stream)
{
	struct share_cell *cell = stream->share.cell;

	if (likely(!cell) || stream->share.ownership)
		return;
	make_owed_shutdown(stream);
	if (atomic_exchange(&cell->refused, false))
		give_edges(stream->anchor.fd);
}

/* Returns whether the stream is claimed now. */
static bool conclude(struct stream *stream, enum share_claim claim)
{
	if (claim == SHARE_STILL_OWNED)
		return false;
	if (claim == SHARE_BYTES_LOST)
		anchor_abort(stream->anchor.fd, false);
	claim_catch_up(stream);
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
