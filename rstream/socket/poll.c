#include "rstream/socket/poll.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>

#include "rstream/base/clock.h"
#include "rstream/base/mask.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/epoll/set.h"
#include "rstream/socket/syn_capture_filter.h"
#include "rstream/stream/claim.h"
#include "rstream/wait/batch.h"
#include "rstream/wait/progress.h"
#include "rstream/wait/service.h"
#include "rstream/wait/spin.h"

enum { NEAR_ENTRIES = 16, NEAR_DOORBELLS = 8 };

static const uint64_t LOOK_EVERY = 5 * MICROSECOND;

/* What we know of one entry. */
struct place {
	struct sock *sock;
	bool engaged; /* held, and answered by us; else one of the stream's `kernel_calls` if `counted` */
	bool counted;
	bool unclaimed; /* a relative has yet to hand it back, so nothing is ready */
	uint64_t ticket;
	struct snapshot snapshot;
	struct poller poller;
	struct nest_visit visit; /* of an epoll set */
};

struct spare {
	struct spare *next;
	struct waiter waiter;
};

struct scratch {
	struct scratch *next;
	size_t size;
};

struct round {
	struct poll_request *request;
	struct place *places;
	struct pollfd *kernel; /* the entries with engaged streams blanked out, then the waiter's descriptors */
	size_t placed, engaged, unclaimed, sets, others, doorbell_room;
	struct spare *spare;
	bool has_doorbell_set; /* an epoll set among the entries has held our descriptors during this call */
	bool too_long; /* with our descriptors the array is past RLIMIT_NOFILE */
};

/* What calls leave for later ones. */
#define EMPTY_CACHE                                                                                                    \
	{                                                                                                              \
		.lock = LOCK_OF(RANK_SPARE_WAITERS), .pool = POOL_OF(struct spare)                                     \
	}
static struct poll_cache {
	struct lock lock;
	struct pool pool;
	struct spare *spares;
	struct scratch *scratches;
} cache = EMPTY_CACHE;

void *poll_scratch_get(size_t size, void *near, size_t near_size)
{
	if (size <= near_size)
		return near;

	int saved = errno;

	guard_enter();
	lock(&cache.lock);
	struct scratch *scratch = cache.scratches;

	if (scratch)
		cache.scratches = scratch->next;
	unlock(&cache.lock);
	size += sizeof *scratch;
	if (scratch && scratch->size < size) {
		pages_put(scratch, scratch->size);
		scratch = NULL;
	}
	if (!scratch && (scratch = pages_get(2 * size)))
		scratch->size = 2 * size;
	errno = saved;
	guard_leave();
	return scratch ? scratch + 1 : NULL;
}

void poll_scratch_put(void *memory, const void *near)
{
	if (memory == near)
		return;

	struct scratch *scratch = (struct scratch *)memory - 1;

	guard_enter();
	lock(&cache.lock);
	scratch->next = cache.scratches;
	cache.scratches = scratch;
	unlock(&cache.lock);
	guard_leave();
}

static void retire(struct spare *spare)
{
	waiter_close(&spare->waiter);
	pool_put(&cache.pool, spare);
}

static struct spare *borrow_waiter(void)
{
	lock(&cache.lock);
	struct spare *spare = cache.spares;

	if (spare)
		cache.spares = spare->next;
	unlock(&cache.lock);
	if (spare || !(spare = pool_get(&cache.pool)))
		return spare;
	waiter_init(&spare->waiter, NULL);
	if (waiter_open(&spare->waiter))
		return spare;
	retire(spare);
	return NULL;
}

static void return_waiter(struct spare *spare)
{
	lock(&cache.lock);
	bool kept = service_is_running() && !service_is_stopping();

	if (kept) {
		spare->next = cache.spares;
		cache.spares = spare;
	}
	unlock(&cache.lock);
	if (!kept)
		retire(spare);
}

void poll_close_spares(void)
{
	lock(&cache.lock);
	struct spare *spare = cache.spares;

	cache.spares = NULL;
	unlock(&cache.lock);
	for (struct spare *next; spare; spare = next) {
		next = spare->next;
		retire(spare);
	}
}

void poll_forget(void)
{
	cache = (struct poll_cache)EMPTY_CACHE;
}

bool poll_is_interrupted(const sigset_t *mask)
{
	return (guard.held | guard.masked) & ~(mask ? mask_of(mask) : 0);
}

long poll_error_of_sleep(long result, const sigset_t *mask)
{
	bool kept_out = result == -EINTR && guard.interrupted && !poll_is_interrupted(mask);

	return result < 0 && !kept_out ? result : 0;
}

static void place_slowly(struct place *place, struct pollfd *entry)
{
	place->sock = table_lock_sock(entry->fd);
	if (!place->sock)
		return;

	struct stream *stream = &place->sock->stream;

	place->unclaimed = !claim_briefly(stream);
	entry->revents =
		stream_is_engaged(stream) ? ready_events(stream, (unsigned short)entry->events, &place->snapshot) : 0;
	place->engaged = stream_is_engaged(stream);
	if (place->engaged) {
		stream->waiting.holds++;
		watches_note_look(place->sock, entry->events, entry->revents);
	} else if (entry->events & READABLE) {
		place->counted = stream_enter_kernel(stream, RX, true, &place->ticket);
	}
	unlock(&stream->lock);
}

/* Sorts the entries into ours and the kernel's, and answers ours. */
static void take_places(struct round *round)
{
	round->placed = round->engaged = round->unclaimed = round->sets = round->others = 0;
	for (nfds_t i = 0; i < round->request->count; i++, round->placed++) {
		struct pollfd *entry = &round->request->entries[i];
		struct place *place = &round->places[i];
		struct file *file = table_peek(entry->fd);

		place->sock = as_sock(file);
		place->engaged = place->counted = place->unclaimed = false;
		place->poller.waiter = NULL;
		place->visit = unlikely(as_set(file)) ? nest_enter(entry->fd) : (struct nest_visit){ 0 };
		if (place->sock && entry->events & READABLE)
			place->counted = stream_enter_kernel(&place->sock->stream, RX, false, &place->ticket);
		if (place->sock && !place->counted &&
		    (entry->events & READABLE || place->sock->stream.kernel_calls & CALLS_SLOW))
			place_slowly(place, entry);
		round->kernel[i] =
			(struct pollfd){ place->engaged || place->unclaimed ? -1 : entry->fd, entry->events, 0 };
		round->engaged += place->engaged;
		round->unclaimed += place->unclaimed;
		round->sets += place->visit.set != NULL;
		round->others += round->kernel[i].fd >= 0;
	}
}

static void leave_place(struct place *place)
{
	struct stream *stream = &place->sock->stream;

	lock(&stream->lock);
	for (struct poller **at = &place->sock->pollers; place->poller.waiter && *at; at = &(*at)->next) {
		if (*at == &place->poller) {
			*at = place->poller.next;
			break;
		}
	}
	stream_let_go(stream);
	stream_unlock(stream);
}

static void leave_places(void *pointer)
{
	struct round *round = pointer;

	for (nfds_t i = 0; i < round->placed; i++) {
		struct place *place = &round->places[i];

		nest_leave(place->visit);
		if (place->engaged)
			leave_place(place);
		else if (place->counted)
			stream_leave_kernel(&place->sock->stream, RX, place->ticket, -1);
	}
	if (round->spare)
		return_waiter(round->spare);
	round->spare = NULL;
}

/* Whether the kernel's word about the entries must be checked. */
static bool has_doorbell_set(struct round *round)
{
	for (nfds_t i = 0; round->sets && i < round->placed; i++)
		round->has_doorbell_set |= round->places[i].visit.set && round->places[i].visit.set->waiter.fd >= 0;
	return round->has_doorbell_set;
}

static short events_of_set(struct nest_visit visit, const struct pollfd *entry)
{
	if (visit.ready)
		return entry->events & READABLE;
	return entry->revents & READABLE && !nest_confirm(entry->fd) ? 0 : entry->revents;
}

static long count_ready(const struct round *round)
{
	const struct poll_request *request = round->request;
	long ready = 0;

	for (nfds_t i = 0; i < request->count; i++) {
		struct pollfd *entry = &request->entries[i];

		if (unlikely(round->places[i].visit.set))
			round->kernel[i].revents = events_of_set(round->places[i].visit, &round->kernel[i]);
		if (!round->places[i].engaged)
			entry->revents = round->kernel[i].revents;
		if (request->selecting && !(entry->events & POLLIN))
			entry->revents &= entry->events | POLLNVAL | (entry->events & POLLOUT ? POLLERR : 0);
		/* A hang-up that select does not report would end every sleep at once. */
		if (round->kernel[i].revents && !entry->revents)
			round->kernel[i].fd = -1;
		ready += entry->revents != 0;
	}
	return ready;
}

/* Returns how many of the kernel's descriptors are ready, or a negative errno. */
static long look_at_kernel(struct round *round)
{
	return round->others ? sys(ppoll, round->kernel, round->request->count, &(struct timespec){ 0 }, NULL, 0) : 0;
}

static bool has_changed(const struct round *round)
{
	for (nfds_t i = 0; i < round->request->count; i++)
		if (round->places[i].engaged && snapshot_changed(&round->places[i].snapshot))
			return true;
	return false;
}

static bool spin_for_change(struct round *round)
{
	struct spin spin;
	uint64_t looked_at = 0;

	if (!spin_begin(&spin))
		return false;
	while (spin_again(&spin, round->request->count + (transport_driven_links ? 8 : 0), round->request->deadline)) {
		bool look = spin.now - looked_at >= LOOK_EVERY;

		progress_run();
		if (has_changed(round) || (look && looked_at && look_at_kernel(round) > 0)) {
			spin_won();
			return true;
		}
		if (look)
			looked_at = spin.now;
	}
	return false;
}

static void arm_places(struct round *round)
{
	for (nfds_t i = 0; i < round->request->count; i++) {
		struct place *place = &round->places[i];

		if (!place->engaged)
			continue;

		struct stream *stream = &place->sock->stream;

		lock(&stream->lock);
		if (round->spare) {
			place->poller = (struct poller){ place->sock->pollers, &round->spare->waiter };
			place->sock->pollers = &place->poller;
			ready_arm(stream, (unsigned short)round->request->entries[i].events, &round->spare->waiter);
		} else {
			stream_hand_back(stream, REASON_DESCRIPTORS, URGENCY_QUIET);
			stream_await_release(stream, round->request->deadline);
		}
		unlock(&stream->lock);
	}
}

static long sleep_for_change(struct round *round)
{
	struct poll_request *request = round->request;
	struct pollfd *doorbells = round->kernel + request->count;

	round->spare = round->too_long ? NULL : borrow_waiter();
	if (round->spare)
		waiter_trim(&round->spare->waiter, round->doorbell_room - 2 - round->engaged);
	arm_places(round);
	if (!round->spare)
		return 0;

	struct waiter *waiter = &round->spare->waiter;

	waiter_collect(waiter, NULL, NULL);
	waiter_doze(waiter);
	if (has_changed(round)) {
		waiter->asleep = false;
		return 0;
	}

	size_t count = waiter_descriptors(waiter, doorbells);
	long error = sleep_in_poll(round->kernel, request->count + count, request->mask, request->deadline,
				   leave_places, round);

	waiter_wake_up(waiter);
	for (size_t i = 0; !error && i < count; i++)
		if (doorbells[i].revents)
			waiter_drain(waiter, doorbells[i].fd, doorbells[i].revents & POLLHUP);
	progress_run();
	round->too_long = error == -EINVAL;
	return poll_error_of_sleep(round->too_long ? 0 : error, request->mask);
}

/* A thread that waits on one stream alone sleeps as a read does, and needs no descriptor. */
static long sleep_on_stream(struct round *round)
{
	nfds_t i = 0;

	while (!round->places[i].engaged)
		i++;

	struct stream *stream = &round->places[i].sock->stream;

	lock(&stream->lock);
	long result = ready_sleep_once(stream, (unsigned short)round->request->entries[i].events,
				       &round->places[i].snapshot, round->request->deadline);

	unlock(&stream->lock);
	return result;
}

/* Whether a stream that was quiet has become ready since. */
static bool look_again(struct place *place, struct pollfd *entry)
{
	if (!place->engaged || entry->revents & READABLE || !snapshot_changed(&place->snapshot))
		return false;

	struct stream *stream = &place->sock->stream;
	unsigned before = (unsigned short)entry->revents;

	/* The place keeps its snapshot, so a change that makes nothing ready still prevents a sleep. */
	lock(&stream->lock);
	if (stream_is_engaged(stream))
		entry->revents |= ready_events(stream, (unsigned short)entry->events, &(struct snapshot){ 0 });
	unlock(&stream->lock);
	return (unsigned short)entry->revents != before;
}

/* An entry that was passed over may have been written to before a later one that is ready. */
static void catch_up(struct round *round)
{
	for (bool news = true; news;) {
		news = false;
		for (nfds_t i = 0; i < round->request->count; i++)
			news |= look_again(&round->places[i], &round->request->entries[i]);
	}
}

static long sleep_on_others(struct round *round)
{
	struct poll_request *request = round->request;
	long error =
		sleep_in_poll(round->kernel, request->count, request->mask, request->deadline, leave_places, round);

	progress_run();
	return poll_error_of_sleep(error, request->mask);
}

/* Returns -EAGAIN when the entries must be looked at again. */
static long serve(struct round *round, bool *spun)
{
	struct poll_request *request = round->request;

	if (round->engaged > 1)
		catch_up(round);

	long result = look_at_kernel(round);

	if (result > 0)
		catch_up(round);
	result = result < 0 ? result : count_ready(round);
	request->served = true;
	if (result)
		return result;
	if (request->deadline && poll_is_interrupted(request->mask))
		return -EINTR;
	if (unlikely(transport_driven_links) && !*spun) {
		progress_drive();
		*spun = !request->deadline;
		if (has_changed(round))
			return -EAGAIN;
	}
	if (!clock_left(request->deadline))
		return 0;
	if (guard.interrupted || (!*spun && spin_for_change(round)))
		return -EAGAIN;
	*spun = true;
	if (unlikely(!round->engaged))
		return sleep_on_others(round) ?: -EAGAIN;
	result = round->engaged == 1 && !round->others && !request->mask ? sleep_on_stream(round)
									 : sleep_for_change(round);
	return result ?: -EAGAIN;
}

/* Nothing tells us when a relative has let go. */
static long serve_for_a_while(struct round *round, bool *spun)
{
	struct poll_request *request = round->request;
	uint64_t deadline = request->deadline;

	request->deadline = least(deadline, clock_now() + SHARE_RETRY);
	long result = serve(round, spun);

	request->deadline = deadline;
	return result || !clock_left(deadline) ? result : -EAGAIN;
}

long poll_run(struct poll_request *request)
{
	struct {
		struct place places[NEAR_ENTRIES];
		struct pollfd kernel[2 * NEAR_ENTRIES + NEAR_DOORBELLS];
	} near;
	size_t size =
		request->count * sizeof(struct place) + (2 * request->count + NEAR_DOORBELLS) * sizeof(struct pollfd);
	struct round round = { request, poll_scratch_get(size, &near, sizeof near),
			       .doorbell_room = request->count + NEAR_DOORBELLS };
	int saved = errno;
	bool spun = false;
	long result;

	if (!round.places)
		return -ENOMEM;
	round.kernel = (struct pollfd *)(round.places + request->count);
	do {
		if (unlikely(load_relaxed(&guard_cancellation_used)))
			pthread_testcancel();
		guard_enter();
		take_places(&round);
		if (round.engaged || round.unclaimed || has_doorbell_set(&round)) {
			batch_before_wait();
			result = unlikely(round.unclaimed) ? serve_for_a_while(&round, &spun) : serve(&round, &spun);
			batch_after_wait(result);
		} else {
			request->served = false;
			guard_leave();
			result = request->in_kernel(request);
			guard_enter();
			if (result > 0 && has_doorbell_set(&round))
				result = -EAGAIN;
		}
		if (unlikely(load_relaxed(&syn_capture_was_sent)) && result > 0 &&
		    (request->served || !request->selecting))
			result = syn_filter_poll(request, result);
		leave_places(&round);
		/* Leaving the guard runs the handler, and the next round would not know of it. */
		if (result == -EAGAIN && request->deadline && poll_is_interrupted(request->mask))
			result = -EINTR;
		if (result != -EAGAIN)
			poll_scratch_put(round.places, &near);
		errno = saved;
		guard_leave();
	} while (result == -EAGAIN);
	return result;
}

static bool involves_us(const struct pollfd *entries, nfds_t count)
{
	if (!entries || count > TABLE_SIZE || !table_end || table_bypassed())
		return false;
	for (nfds_t i = 0; i < count; i++)
		if (table_peek(entries[i].fd))
			return true;
	return false;
}

static long poll_in_kernel(struct poll_request *request)
{
	uint64_t left = least((clock_left(request->deadline) + MILLISECOND - 1) / MILLISECOND, INT_MAX);
	int result = REAL(poll)(request->entries, request->count, request->deadline == NEVER ? -1 : (int)left);

	return result < 0 ? -errno : result;
}

static long ppoll_in_kernel(struct poll_request *request)
{
	struct timespec left = clock_timespec(clock_left(request->deadline));
	int result =
		REAL(ppoll)(request->entries, request->count, request->deadline == NEVER ? NULL : &left, request->mask);

	return result < 0 ? -errno : result;
}

int engine_poll(struct pollfd *entries, nfds_t count, int timeout)
{
	if (!involves_us(entries, count))
		return REAL(poll)(entries, count, timeout);

	uint64_t deadline = clock_deadline_of_poll(timeout);

	return libc_result(poll_run(&(struct poll_request){ entries, count, deadline, .in_kernel = poll_in_kernel }));
}

int engine_ppoll(struct pollfd *entries, nfds_t count, const struct timespec *timeout, const sigset_t *mask)
{
	if (!involves_us(entries, count) || !clock_is_valid(timeout))
		return REAL(ppoll)(entries, count, timeout, mask);
	return libc_result(poll_run(
		&(struct poll_request){ entries, count, clock_deadline(timeout), mask, .in_kernel = ppoll_in_kernel }));
}
