/* select, as a poll. */
#include <errno.h>
#include <string.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/poll.h"
#include "rstream/socket/syn_capture_filter.h"
#include "rstream/socket/table.h"

enum { WORD_BITS = 8 * sizeof(unsigned long), POLL_BATCH = 128, NEAR_ENTRIES = 32 };

static const short asked[3] = { POLLIN, POLLOUT, POLLPRI };
static const short answered[3] = { POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI };

struct selection {
	struct poll_request request;
	int count;
	fd_set *sets[3];
	bool with_mask; /* pselect */
};

static bool any_open(int first)
{
	struct pollfd entries[POLL_BATCH];

	for (int i = 0; i < POLL_BATCH; i++)
		entries[i] = (struct pollfd){ .fd = first + i };
	sys(ppoll, entries, POLL_BATCH, &(struct timespec){ 0 }, NULL, 0);
	for (int i = 0; i < POLL_BATCH; i++)
		if (!(entries[i].revents & POLLNVAL) && !hidden_is(first + i))
			return true;
	return false;
}

/*
 * Old programs pass the descriptor limit with sets of FD_SETSIZE. That works while the kernel's table is smaller than
 * the sets, and our high descriptors make it larger.
 */
static int true_count(int count)
{
	int reach = FD_SETSIZE;

	if (count <= FD_SETSIZE || !table_is_active() || (sys(fcntl, count - 1, F_GETFD) >= 0 && !hidden_is(count - 1)))
		return count;
	while (reach < count && (reach < table_end || any_open(reach)))
		reach += POLL_BATCH;
	return least(reach, count);
}

static unsigned long word_of(const struct selection *selection, int set, int word)
{
	unsigned long bits = selection->sets[set] ? ((unsigned long *)selection->sets[set])[word] : 0;
	int beyond = (word + 1) * WORD_BITS - selection->count;

	return beyond > 0 ? bits & ~0UL >> beyond : bits;
}

/* Counts the entries, and fills them in if there is an array. */
static nfds_t convert(const struct selection *selection, struct pollfd *entries, bool *involves_us)
{
	nfds_t count = 0;

	for (int word = 0; word * WORD_BITS < selection->count; word++) {
		unsigned long bits[3] = { word_of(selection, 0, word), word_of(selection, 1, word),
					  word_of(selection, 2, word) };

		for (unsigned long rest = bits[0] | bits[1] | bits[2]; rest; rest &= rest - 1, count++) {
			int bit = __builtin_ctzl(rest), fd = word * WORD_BITS + bit, events = 0;

			*involves_us |= table_peek(fd) != NULL;
			for (int set = 0; set < 3; set++)
				events |= bits[set] >> bit & 1 ? asked[set] : 0;
			if (entries)
				entries[count] = (struct pollfd){ fd, events, 0 };
		}
	}
	return count;
}

static long answer(struct selection *selection)
{
	const struct poll_request *request = &selection->request;
	long ready = 0;

	for (nfds_t i = 0; i < request->count; i++)
		if (request->entries[i].revents & POLLNVAL)
			return -EBADF;
	for (int set = 0; set < 3; set++) {
		unsigned long *words = (unsigned long *)selection->sets[set];

		if (!words)
			continue;
		memset(words, 0, (selection->count + WORD_BITS - 1) / WORD_BITS * sizeof *words);
		for (nfds_t i = 0; i < request->count; i++) {
			const struct pollfd *entry = &request->entries[i];

			if (entry->events & asked[set] && entry->revents & answered[set]) {
				words[entry->fd / WORD_BITS] |= 1UL << entry->fd % WORD_BITS;
				ready++;
			}
		}
	}
	return ready;
}

/* Takes out of the kernel's answer the sockets that only a SYN capture made ready. With none left, puts the sets back.
 */
static long answer_without_captures(struct selection *selection)
{
	const struct poll_request *request = &selection->request;
	bool any = false;

	for (struct pollfd *entry = request->entries; entry < request->entries + request->count; entry++) {
		entry->revents = 0;
		for (int set = 0; set < 3; set++)
			if (word_of(selection, set, entry->fd / WORD_BITS) >> entry->fd % WORD_BITS & 1 &&
			    syn_filter_events(entry->fd) & answered[set])
				entry->revents |= asked[set];
		any |= entry->revents != 0;
	}
	for (nfds_t i = 0; !any && i < request->count; i++)
		request->entries[i].revents = request->entries[i].events;

	long ready = answer(selection);

	return any ? ready : -EAGAIN;
}

static long select_in_kernel(struct poll_request *request)
{
	struct selection *selection = container_of(request, struct selection, request);
	struct timespec left = clock_timespec(clock_left(request->deadline));
	struct timeval coarse = { left.tv_sec, (left.tv_nsec + MICROSECOND - 1) / MICROSECOND };
	fd_set **sets = selection->sets;
	bool timed = request->deadline != NEVER;
	int result;

	if (selection->with_mask)
		result =
			REAL(pselect)(selection->count, sets[0], sets[1], sets[2], timed ? &left : NULL, request->mask);
	else
		result = REAL(select)(selection->count, sets[0], sets[1], sets[2], timed ? &coarse : NULL);
	if (unlikely(load_relaxed(&syn_capture_was_sent)) && result > 0)
		return answer_without_captures(selection);
	return result < 0 ? -errno : result;
}

static bool involves_us(struct selection *selection)
{
	bool involved = false;

	if (selection->count > 0 && table_end && !table_bypassed())
		selection->request.count = convert(selection, NULL, &involved);
	return involved;
}

static int run(struct selection *selection, const struct timespec *timeout)
{
	struct poll_request *request = &selection->request;
	struct pollfd near[NEAR_ENTRIES];

	request->entries = poll_scratch_get(request->count * sizeof *near, near, sizeof near);
	if (!request->entries)
		return libc_result(-ENOMEM);
	convert(selection, request->entries, &(bool){ false });
	request->deadline = clock_deadline(timeout);
	request->in_kernel = select_in_kernel;
	request->selecting = true;

	long result = poll_run(request);

	if (result >= 0 && request->served)
		result = answer(selection);
	poll_scratch_put(request->entries, near);
	return libc_result(result);
}

int engine_select(int count, fd_set *readers, fd_set *writers, fd_set *exceptions, struct timeval *timeout)
{
	struct selection selection = { .count = true_count(count), .sets = { readers, writers, exceptions } };

	if (!involves_us(&selection) || (timeout && (timeout->tv_sec < 0 || timeout->tv_usec < 0)))
		return REAL(select)(selection.count, readers, writers, exceptions, timeout);
	if (!timeout)
		return run(&selection, NULL);

	struct timespec time = { least(timeout->tv_sec, 1UL << 40) + timeout->tv_usec / 1000000,
				 timeout->tv_usec % 1000000 * MICROSECOND };
	int result = run(&selection, &time);

	if (selection.request.deadline != NEVER) {
		time = clock_timespec(result ? clock_left(selection.request.deadline) : 0);
		*timeout = (struct timeval){ time.tv_sec, time.tv_nsec / MICROSECOND };
	}
	return result;
}

int engine_pselect(int count, fd_set *readers, fd_set *writers, fd_set *exceptions, const struct timespec *timeout,
		   const sigset_t *mask)
{
	struct selection selection = { { .mask = mask }, true_count(count), { readers, writers, exceptions }, true };

	if (!involves_us(&selection) || !clock_is_valid(timeout))
		return REAL(pselect)(selection.count, readers, writers, exceptions, timeout, mask);
	return run(&selection, timeout);
}
