/*
 * io_uring. Each request is read just before it is submitted. The first one that may concern a stream, or that cannot
 * be read, keeps the whole process on the kernel. The numbers are the kernel's, as old headers lack them.
 */
#include "preload/preload.h"

#include "preload/uring.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"
#include "rstream/socket/io.h"
#include "rstream/wait/service.h"

#define BITS(first, last) ((UINT64_C(2) << (last)) - (UINT64_C(1) << (first)))
#define BIT(number) BITS(number, number)

/* All but SQPOLL, with which no call submits, and those that change the requests' size or place. */
static const uint64_t PLAIN_SETUPS = BIT(0) | BITS(3, 9) | BITS(11, 13) | BITS(16, 17);
/* Those that use no descriptor but `fd`: I/O and polls, timeouts, and work on files, buffers and futexes. */
static const uint64_t PLAIN_REQUESTS = BITS(0, 8) | BITS(11, 12) | BITS(14, 15) | BITS(17, 19) | BITS(21, 28) |
				       BITS(31, 32) | BITS(35, 39) | BITS(41, 44) | BITS(50, 53) | BIT(55);
/* Those that add no file to a ring. */
static const uint64_t PLAIN_REGISTRATIONS = BITS(0, 1) | BITS(3, 5) | BITS(7, 12) | BITS(15, 19) | BITS(22, 26);

enum { SETUP_NO_ARRAY = 1 << 16, ENTER_BY_INDEX = 1 << 4, REQUEST_BY_INDEX = 1 };
enum { REGISTER_FILES = 2, REGISTER_FILES_UPDATE = 6, REQUESTS_OFFSET = 0x10000000 };
/* A later liburing may submit by a function that has no hook here. */
enum { NEWEST_LIBURING = 11, MOST_RINGS = 64 };

struct uring_request {
	uint8_t operation, flags;
	int32_t fd;
	uint64_t rest[7];
};

struct parameters {
	uint32_t entries, completions, flags, unused[7];
	uint32_t head, tail, unused_offsets[4], array;
};

struct files_update {
	uint64_t offset;
	const int *fds;
};

/* How liburing's struct io_uring begins. */
struct library_ring {
	const _Atomic unsigned *head, *tail;
	const unsigned *mask, *unused[4];
	const struct uring_request *requests;
	unsigned flushed, prepared;
};

/* Our own view of a ring that was made without liburing. It keeps the ring open, so it goes with the descriptor. */
static struct uring_view {
	_Atomic unsigned references;
	_Atomic int fd_plus_one;
	struct parameters layout;
	char *queue;
	struct uring_request *requests;
} views[MOST_RINGS];

static bool is_among(uint64_t set, unsigned number)
{
	return number < 64 && set >> number & 1;
}

static bool is_watching(void)
{
	return table_is_active() && service_ban() != REASON_ASYNC_IO;
}

static void require(bool harmless)
{
	if (!harmless && is_watching())
		process_hand_back(REASON_ASYNC_IO, STREAMS_FOR_GOOD);
}

static bool is_other_file(int fd)
{
	return !table_peek(fd) && !hidden_is(fd);
}

/* A file that a request names by its index was looked at when it was registered. */
static bool is_harmless(const struct uring_request *request)
{
	return is_among(PLAIN_REQUESTS, request->operation) &&
	       (request->flags & REQUEST_BY_INDEX || is_other_file(request->fd));
}

static void check_files(const int *fds, unsigned count)
{
	bool harmless = is_watching() && io_can_read(fds, count * sizeof *fds);

	for (unsigned i = 0; harmless && i < count; i++)
		harmless = is_other_file(fds[i]);
	require(harmless);
}

static void check_setup(unsigned flags)
{
	require(!(flags & ~PLAIN_SETUPS));
}

static size_t queue_size(const struct parameters *layout)
{
	return most(most(layout->head, layout->tail), layout->array) +
	       (layout->flags & SETUP_NO_ARRAY ? 1 : layout->entries) * sizeof(uint32_t);
}

static void release(struct uring_view *view)
{
	struct uring_view last = { .layout = view->layout, .queue = view->queue, .requests = view->requests };

	if (--view->references)
		return;
	sys(munmap, last.queue, queue_size(&last.layout));
	sys(munmap, last.requests, last.layout.entries * sizeof *last.requests);
}

static void drop_views(unsigned first, unsigned last)
{
	for (struct uring_view *view = views; view < views + MOST_RINGS; view++) {
		int seen = view->fd_plus_one;

		if (seen && seen - 1U >= first && seen - 1U <= last && !table_in_vfork_child() &&
		    atomic_compare_exchange_strong(&view->fd_plus_one, &seen, 0))
			release(view);
	}
}

/* A ring that gets no view counts as unreadable at its first submission. */
static void add_view(int fd, const struct parameters *layout)
{
	struct uring_view *view = views;

	descriptors_closing = drop_views;
	drop_views(fd, fd);
	while (!atomic_compare_exchange_strong(&view->references, &(unsigned){ 0 }, 1))
		if (++view == views + MOST_RINGS)
			return;

	long queue = sys(mmap, NULL, queue_size(layout), PROT_READ, MAP_SHARED, fd, 0);
	long requests = sys(mmap, NULL, layout->entries * sizeof(struct uring_request), PROT_READ, MAP_SHARED, fd,
			    REQUESTS_OFFSET);

	view->layout = *layout;
	view->queue = (char *)queue;
	view->requests = (struct uring_request *)requests;
	if (queue < 0 || requests < 0)
		release(view);
	else
		view->fd_plus_one = fd + 1;
}

static bool is_queue_harmless(const struct uring_view *view)
{
	const struct parameters *layout = &view->layout;
	const uint32_t *array = (const uint32_t *)(view->queue + layout->array);
	uint32_t head = *(_Atomic uint32_t *)(view->queue + layout->head), mask = layout->entries - 1;
	uint32_t count = *(_Atomic uint32_t *)(view->queue + layout->tail) - head;

	for (uint32_t i = 0; i < least(count, layout->entries); i++) {
		uint32_t index = layout->flags & SETUP_NO_ARRAY ? head + i : array[(head + i) & mask];

		if (!is_harmless(&view->requests[index & mask]))
			return false;
	}
	return true;
}

static bool is_ring_harmless(int fd)
{
	for (struct uring_view *view = views; view < views + MOST_RINGS; view++) {
		if (view->fd_plus_one - 1 != fd)
			continue;

		unsigned references = view->references;

		while (references && !atomic_compare_exchange_weak(&view->references, &references, references + 1))
			continue;
		if (!references)
			return false;

		bool harmless = fd >= 0 && view->fd_plus_one - 1 == fd && is_queue_harmless(view);

		release(view);
		return harmless;
	}
	return false;
}

long uring_setup(long entries, long parameters)
{
	long fd = sys(io_uring_setup, entries, parameters);
	const struct parameters *layout = (const struct parameters *)parameters;

	if (fd >= 0)
		check_setup(layout->flags);
	if (fd >= 0 && is_watching())
		IF_ACTIVE(add_view(fd, layout));
	return fd;
}

void uring_before_enter(int fd, unsigned count, unsigned flags)
{
	bool harmless = !count || fd < 0;

	if (!harmless && !(flags & ENTER_BY_INDEX) && is_watching())
		PROCESS_GUARDED(harmless = is_ring_harmless(fd));
	require(harmless);
}

void uring_before_register(unsigned operation, const void *argument, unsigned count)
{
	if (operation == REGISTER_FILES)
		check_files(argument, count);
	else if (operation == REGISTER_FILES_UPDATE && is_watching() &&
		 io_can_read(argument, sizeof(struct files_update)))
		check_files(((const struct files_update *)argument)->fds, count);
	else
		require(is_among(PLAIN_REGISTRATIONS, operation));
}

static void check_library(unsigned flags)
{
	int (*minor_version)(void) = libc_resolve_in("liburing.so.2", "io_uring_minor_version");
	int saved = errno;

	check_setup(flags);
	require(minor_version() <= NEWEST_LIBURING);
	errno = saved;
}

static void check_library_parameters(long parameters)
{
	check_library(((const struct parameters *)parameters)->flags);
}

static void check_prepared(long pointer)
{
	const struct library_ring *ring = (const struct library_ring *)pointer;

	if (!is_watching())
		return;

	unsigned head = *ring->head, count = least(ring->prepared - head, *ring->mask + 1);

	for (unsigned i = 0; i < count; i++)
		require(is_harmless(&ring->requests[(head + i) & *ring->mask]));
}

/* A library that was loaded privately is not among the next. One whose functions we remember must stay loaded. */
static void *find(void *_Atomic *known, const char *name)
{
	int saved = errno;
	void *function = libc_resolve_in("liburing.so.2", name);

	if (dlopen("liburing.so.2", RTLD_LAZY | RTLD_NOLOAD))
		*known = function;
	errno = saved;
	return function;
}

/* liburing makes its system calls inline. */
#define LIBRARY_HOOK(name, before)                                                                                     \
	HOOK(int, name, long a, long b, long c, long d, long e, long f)                                                \
	{                                                                                                              \
		static void *_Atomic known;                                                                            \
		before;                                                                                                \
		return ((typeof(hook_##name) *)(load_relaxed(&known) ?: find(&known, #name)))(a, b, c, d, e, f);       \
	}

LIBRARY_HOOK(io_uring_queue_init, check_library(c))
LIBRARY_HOOK(io_uring_queue_init_params, check_library_parameters(c))
LIBRARY_HOOK(io_uring_queue_init_mem, check_library_parameters(c))
LIBRARY_HOOK(io_uring_queue_mmap, check_library_parameters(b))

LIBRARY_HOOK(io_uring_submit, check_prepared(a))
LIBRARY_HOOK(io_uring_submit_and_get_events, check_prepared(a))
LIBRARY_HOOK(io_uring_submit_and_wait, check_prepared(a))
LIBRARY_HOOK(io_uring_submit_and_wait_timeout, check_prepared(a))
LIBRARY_HOOK(io_uring_submit_and_wait_min_timeout, check_prepared(a))
LIBRARY_HOOK(io_uring_submit_and_wait_reg, check_prepared(a))
/* On an old kernel a timeout is a request, and takes the prepared ones with it. */
LIBRARY_HOOK(io_uring_wait_cqe_timeout, if (c) check_prepared(a))
LIBRARY_HOOK(io_uring_wait_cqes, if (d) check_prepared(a))
LIBRARY_HOOK(io_uring_wait_cqes_min_timeout, if (d) check_prepared(a))
LIBRARY_HOOK(__io_uring_get_cqe, if ((unsigned)c) check_prepared(a))

LIBRARY_HOOK(io_uring_register_files, check_files((const int *)b, c))
LIBRARY_HOOK(io_uring_register_files_tags, check_files((const int *)b, d))
LIBRARY_HOOK(io_uring_register_files_update, check_files((const int *)c, d))
LIBRARY_HOOK(io_uring_register_files_update_tag, check_files((const int *)c, e))

LIBRARY_HOOK(io_uring_enter, uring_before_enter(a, b, d))
LIBRARY_HOOK(io_uring_enter2, uring_before_enter(a, b, d))
LIBRARY_HOOK(io_uring_register, uring_before_register(b, (const void *)c, d))

HOOK(int, io_uring_setup, unsigned entries, void *parameters)
{
	return uring_setup(entries, (long)parameters);
}
