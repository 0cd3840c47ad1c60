#include "util/api/wait.h"

#include "util/api/completion_queue.h"
#include "util/api/counter.h"
#include "util/api/event_queue.h"
#include "util/api/object.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

struct wait_set {
	struct fid_wait fid;
	struct queue_waiter waiter;
};

static void waiter_init(struct queue_waiter *waiter, struct provider_fabric *fabric)
{
	*waiter = (struct queue_waiter){ .fabric = fabric, .event_fd = -1, .epoll_fd = -1 };
	list_init(&waiter->sources);
}

static void waiter_destroy(struct queue_waiter *waiter)
{
	if (waiter->epoll_fd >= 0)
		close(waiter->epoll_fd);
	if (waiter->event_fd >= 0)
		close(waiter->event_fd);
}

static int need_event_fd(struct queue_waiter *waiter)
{
	if (waiter->event_fd < 0)
		waiter->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	return waiter->event_fd < 0 ? -errno : 0;
}

static int need_epoll_fd(struct queue_waiter *waiter)
{
	struct epoll_event readable = { .events = EPOLLIN };
	int error = need_event_fd(waiter), fd;

	if (error || waiter->epoll_fd >= 0)
		return error;
	fd = epoll_create1(EPOLL_CLOEXEC);
	if (fd < 0)
		return -errno;
	if (epoll_ctl(fd, EPOLL_CTL_ADD, waiter->event_fd, &readable) ||
	    epoll_ctl(fd, EPOLL_CTL_ADD, waiter->fabric->loop.epoll_fd, &readable)) {
		error = -errno;
		close(fd);
		return error;
	}
	waiter->epoll_fd = fd;
	if (waiter->rung)
		waiter_ring(waiter);
	return 0;
}

static void wake_followers(struct queue_waiter *waiter)
{
	if (!waiter->followers)
		return;
	waiter->changed++;
	syscall(SYS_futex, &waiter->changed, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void waiter_ring(struct queue_waiter *waiter)
{
	wake_followers(waiter);
	waiter->rung = true;
	if (waiter->written || (!waiter->polling && waiter->epoll_fd < 0))
		return;
	waiter->written = true;
	eventfd_write(waiter->event_fd, 1);
}

/* While a thread polls, the ring is its own: taking it away could leave that thread asleep. */
static bool arm(struct queue_waiter *waiter)
{
	eventfd_t ignored;

	if (waiter->rung && waiter->polling)
		return false;
	if (waiter->written)
		eventfd_read(waiter->event_fd, &ignored);
	waiter->rung = waiter->written = false;
	return true;
}

static void follow(struct queue_waiter *waiter, uint64_t duration)
{
	struct timespec timeout = { duration / SECOND, duration % SECOND };
	uint32_t seen = waiter->changed;

	waiter->followers++;
	loop_unlock_lazily(&waiter->fabric->loop);
	syscall(SYS_futex, &waiter->changed, FUTEX_WAIT_PRIVATE, seen, duration == NO_DEADLINE ? NULL : &timeout);
	loop_lock(&waiter->fabric->loop);
	waiter->followers--;
}

static int sleep_on_descriptors(struct queue_waiter *waiter, uint64_t duration)
{
	struct loop *loop = &waiter->fabric->loop;
	int error = need_event_fd(waiter);
	struct pollfd fds[] = { { waiter->event_fd, POLLIN, 0 }, { loop->epoll_fd, POLLIN, 0 } };
	struct timespec timeout = { duration / SECOND, duration % SECOND };

	if (error)
		return error;
	arm(waiter);
	waiter->polling = true;
	loop_unlock_lazily(loop);
	if (ppoll(fds, 2, duration == NO_DEADLINE ? NULL : &timeout, NULL) < 0)
		error = -errno;
	loop_lock(loop);
	waiter->polling = false;
	wake_followers(waiter);
	return error;
}

int waiter_block(struct queue_waiter *waiter, int timeout, bool (*done)(void *argument), void *argument)
{
	struct loop *loop = &waiter->fabric->loop;
	uint64_t deadline = timeout < 0 ? NO_DEADLINE : loop_now() + timeout * MILLISECOND;
	unsigned spins = waiter->fabric->network->spin_count;
	int error = 0;

	while (!error && !done(argument)) {
		uint64_t now;

		if (spins) {
			loop_progress(loop);
		} else {
			loop_survey(loop);
			loop_prepare_sleep(loop);
		}
		if (done(argument))
			break;
		now = loop_now();
		if (now >= deadline && !spins)
			return -FI_ETIMEDOUT;
		if (spins) {
			spins = now < deadline ? spins - 1 : 0;
			loop_unlock(loop);
			loop_lock(loop);
		} else if (waiter->polling) {
			follow(waiter, timeout < 0 ? NO_DEADLINE : deadline - now);
		} else {
			error = sleep_on_descriptors(waiter, timeout < 0 ? NO_DEADLINE : deadline - now);
		}
	}
	return error;
}

static bool kind_supported(enum fi_wait_obj kind)
{
	return kind == FI_WAIT_NONE || kind == FI_WAIT_UNSPEC || kind == FI_WAIT_FD || kind == FI_WAIT_YIELD;
}

static int control(struct queue_waiter *waiter, int command, void *argument)
{
	int error;

	if (command == FI_GETWAITOBJ) {
		*(enum fi_wait_obj *)argument = FI_WAIT_FD;
		return 0;
	}
	if (command != FI_GETWAIT)
		return -FI_ENOSYS;
	loop_lock(&waiter->fabric->loop);
	error = need_epoll_fd(waiter);
	if (!error)
		*(int *)argument = waiter->epoll_fd;
	loop_unlock(&waiter->fabric->loop);
	return error;
}

int source_open(struct wait_source *source, struct provider_fabric *fabric, enum fi_wait_obj kind, struct fid_wait *set,
		bool (*has_news)(struct wait_source *source))
{
	source->waiter = &source->own;
	if (kind == FI_WAIT_SET) {
		if (!set || set->fid.fclass != FI_CLASS_WAIT)
			return -FI_EINVAL;
		source->waiter = &owner_of(set, struct wait_set, fid)->waiter;
		if (source->waiter->fabric != fabric)
			return -FI_EINVAL;
	} else if (!kind_supported(kind)) {
		return -FI_ENOSYS;
	}
	waiter_init(&source->own, fabric);
	source->kind = kind;
	source->has_news = has_news;
	loop_lock(&fabric->loop);
	list_append(&source->waiter->sources, &source->link);
	loop_unlock(&fabric->loop);
	return 0;
}

void source_close(struct wait_source *source)
{
	loop_lock(&source->own.fabric->loop);
	list_remove(&source->link);
	loop_unlock(&source->own.fabric->loop);
	waiter_destroy(&source->own);
}

int source_control(struct wait_source *source, int command, void *argument)
{
	if (source->kind == FI_WAIT_NONE && (command == FI_GETWAIT || command == FI_GETWAITOBJ))
		return -FI_ENODATA;
	return control(source->waiter, command, argument);
}

static bool any_news(void *argument)
{
	struct queue_waiter *waiter = argument;

	list_for_each(node, &waiter->sources) {
		struct wait_source *source = owner_of(node, struct wait_source, link);

		if (source->has_news(source))
			return true;
	}
	return false;
}

static struct queue_waiter *waiter_of(struct fid *fid)
{
	switch (fid->fclass) {
	case FI_CLASS_CQ:
		return owner_of(fid, struct completion_queue, fid.fid)->source.waiter;
	case FI_CLASS_EQ:
		return owner_of(fid, struct event_queue, fid.fid)->source.waiter;
	case FI_CLASS_CNTR:
		return owner_of(fid, struct counter, fid.fid)->source.waiter;
	case FI_CLASS_WAIT:
		return &owner_of(fid, struct wait_set, fid.fid)->waiter;
	default:
		return NULL;
	}
}

/* No progress is needed here: whatever the loop has left to do keeps the wait descriptor readable. */
int wait_try(struct fid_fabric *fid, struct fid **fids, int count)
{
	struct provider_fabric *fabric = owner_of(fid, struct provider_fabric, fid);
	int error = 0;

	loop_lock(&fabric->loop);
	loop_prepare_sleep(&fabric->loop);
	for (int i = 0; i < count && !error; i++) {
		struct queue_waiter *waiter = waiter_of(fids[i]);

		if (!waiter || waiter->fabric != fabric)
			error = -FI_EINVAL;
		else if (any_news(waiter) || !arm(waiter))
			error = -FI_EAGAIN;
	}
	loop_unlock(&fabric->loop);
	return error;
}

static int wait_on_set(struct fid_wait *fid, int timeout)
{
	struct queue_waiter *waiter = waiter_of(&fid->fid);
	int error;

	loop_lock(&waiter->fabric->loop);
	error = waiter_block(waiter, timeout, any_news, waiter);
	loop_unlock(&waiter->fabric->loop);
	return error;
}

static int control_set(struct fid *fid, int command, void *argument)
{
	return control(waiter_of(fid), command, argument);
}

static int close_set(struct fid *fid)
{
	struct wait_set *set = owner_of(fid, struct wait_set, fid.fid);
	struct provider_fabric *fabric = set->waiter.fabric;
	unsigned members = !list_empty(&set->waiter.sources);

	if (fabric_release(fabric, &fabric->users, &members))
		return -FI_EBUSY;
	waiter_destroy(&set->waiter);
	free(set);
	return 0;
}

static struct fi_ops object_ops = OBJECT_OPS(close_set, object_no_bind, control_set);
static struct fi_ops_wait wait_ops = { .size = sizeof(struct fi_ops_wait), .wait = wait_on_set };

int wait_set_open(struct fid_fabric *fid, struct fi_wait_attr *attr, struct fid_wait **result)
{
	struct provider_fabric *fabric = owner_of(fid, struct provider_fabric, fid);
	struct wait_set *set;

	if (attr && (attr->flags || !kind_supported(attr->wait_obj)))
		return -FI_ENOSYS;
	set = calloc(1, sizeof(*set));
	if (!set)
		return -FI_ENOMEM;
	set->fid = (struct fid_wait){ { FI_CLASS_WAIT, NULL, &object_ops }, &wait_ops };
	waiter_init(&set->waiter, fabric);
	fabric_hold(fabric, &fabric->users);
	*result = &set->fid;
	return 0;
}
