#include "rstream/stream/audit.h"

#include <errno.h>

#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"
#include "rstream/stream/step.h"

/* A broken stream must end in a reset, and only `connect` can make one. */
static enum reason try_reset(void)
{
	int scratch = HIDDEN(sys(socket, AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));

	if (scratch == -EAFNOSUPPORT)
		scratch = HIDDEN(sys(socket, AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
	if (scratch < 0)
		return reason_of_refusal(scratch);

	bool works = anchor_disconnect(scratch);

	hidden_close(&scratch);
	return works ? REASON_NONE : REASON_SANDBOX;
}

enum reason audit_kernel(struct stream *stream)
{
	static _Atomic bool proven;
	const struct fork_share *share = &stream->share;

	stream->audit.had_other_holders |= share->cell || share->loan || share->came_by;
	if (load_relaxed(&proven))
		return REASON_NONE;

	enum reason why = anchor_lacks_counters(stream->anchor.fd) ? REASON_COUNTERS : try_reset();

	proven = !why && anchor_state(stream->anchor.fd) == TCP_ESTABLISHED;
	return why;
}

/* Other holders only ever add to the kernel's count. */
static void adopt_kernels_count(struct stream *stream, enum direction direction)
{
	uint64_t seen = stream->audit.seen[direction], count;

	if (session_count(&stream->session, direction, &count, NULL) && count > seen &&
	    !CALLS_IN_KERNEL(stream->kernel_calls, direction))
		atomic_compare_exchange_strong(&stream->audit.seen[direction], &seen, count);
}

bool audit_start(struct stream *stream, enum direction direction, uint64_t offset)
{
	int64_t unseen = (int64_t)(offset - stream->audit.seen[direction]);

	if (likely(!unseen))
		return true;
	if (unseen < 0 || !(stream->audit.had_other_holders || stream->share.cell)) {
		stream->policy.pin = stream->policy.pin ?: unseen < 0 ? REASON_COUNTERS : REASON_INLINE;
		session_record_leave(&stream->session, stream->policy.pin);
		return false;
	}
	/* The next upgrade shows whether the two counts keep together from here on. */
	adopt_kernels_count(stream, RX);
	adopt_kernels_count(stream, TX);
	session_record_leave(&stream->session, REASON_SHARED);
	return false;
}
