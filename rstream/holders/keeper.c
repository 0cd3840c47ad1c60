#include "rstream/holders/keeper.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/mask.h"
#include "rstream/base/pool.h"
#include "rstream/link/shm/shm.h"
#include "rstream/peer/peer.h"
#include "rstream/session/refill.h"

enum { MOST_DESCRIPTORS = 1 << 20 };

static const uint64_t LOOK_EVERY = 50 * MILLISECOND;

struct kept_anchor {
	struct fenced_anchor fenced;
	int channel, writer;
	uint64_t inode, channel_inode;
	uint64_t sealed_head;
	void *memory; /* a second mapping of the link, which `shm` reads */
	struct shm_link shm;
	bool watched_here; /* until this program has gone */
};

static struct {
	struct lock lock;
	struct kept_anchor *anchors;
	size_t count, size;
	/* The keeper reads the end of this socket when the program has gone, and a byte when a newer keeper replaces
	 * it. */
	int farewell;
} list = { .lock = LOCK_OF(RANK_KEEPER), .farewell = -1 };

static void *moved(const void *pointer, const void *from, void *to)
{
	return (char *)to + ((const char *)pointer - (const char *)from);
}

static bool map_again(struct kept_anchor *anchor, const struct shm_link *shm)
{
	const char *memory =
		(const char *)least((uintptr_t)shm->tx, (uintptr_t)shm->rx) - offsetof(struct shm_header, directions);
	long copy = sys(mremap, memory, 0, shm_size(shm->link.window), MREMAP_MAYMOVE);

	if (copy < 0)
		return false;
	anchor->memory = (void *)copy;
	anchor->shm = *shm;
	anchor->shm.rx = moved(shm->rx, memory, anchor->memory);
	anchor->shm.tx = moved(shm->tx, memory, anchor->memory);
	anchor->shm.link.rx_ring = moved(shm->link.rx_ring, memory, anchor->memory);
	anchor->sealed_head = shm->rx->head;
	return true;
}

bool keeper_add(const struct session *session, struct peer *peer)
{
	if (!peer)
		return false;

	struct kept_anchor anchor = { refill_describe(session),
				      peer->channel.fd,
				      peer->who.pid,
				      session->anchor->inode,
				      anchor_inode(peer->channel.fd),
				      .watched_here = session->epoch.patience != PATIENCE_ABANDONED };

	lock(&list.lock);
	bool added = anchor.channel_inode &&
		     pages_reserve(&list.anchors, &list.size, (list.count + 1) * sizeof anchor) &&
		     map_again(&anchor, shm_of(session->link));

	if (added) {
		list.anchors[list.count++] = anchor;
		peer->kept = true;
	}
	unlock(&list.lock);
	return added;
}

/* The keeper's own part. It has one thread, and calls nothing that takes a lock of libc's. */

static uint32_t notice_of(struct kept_anchor *anchor)
{
	struct notice notice;

	anchor->shm.link.ops->fetch_notice(&anchor->shm.link, 0, &notice);
	return notice.flags;
}

/* A pooled link is used again only when its writer has done with it. */
static bool has_replayed(struct kept_anchor *anchor)
{
	return notice_of(anchor) & NOTICE_REPLAYING || anchor->shm.rx->head != anchor->sealed_head;
}

/*
 * Where the kernel lets us have the writer's socket, we can replay for it after its death. That spares the anchor a
 * refill, which would fail a read that is waiting. A seccomp filter may kill for the attempt.
 */
static void copy_writers_socket(struct kept_anchor *anchor)
{
	struct tuple ours, theirs;
	long process = anchor->writer > 0 && !sys(prctl, PR_GET_SECCOMP) ? sys(pidfd_open, anchor->writer, 0) : -1;
	int fd = process < 0 ? -1
			     : (int)sys(pidfd_getfd, process, (int)anchor->shm.rx->notice[SHM_NOTICE_DESCRIPTOR], 0);

	sys(close, process);
	if (fd >= 0 && anchor_identify(anchor->fenced.fd, &ours) && anchor_identify(fd, &theirs) &&
	    ours.local_port == theirs.peer_port && ours.peer_port == theirs.local_port && anchor_is_tcp(fd))
		anchor->fenced.writers_socket = fd;
	else
		sys(close, fd);
}

/* Returns whether it needs no more watching. */
static bool settle(struct kept_anchor *anchor, bool program_has_gone)
{
	/* In this order, so that a dead writer's last notice is seen. */
	bool writer_has_gone = anchor_poll(anchor->channel) & (POLLRDHUP | POLLHUP | POLLERR);
	bool replayed = has_replayed(anchor);

	writer_has_gone |= notice_of(anchor) & NOTICE_GONE;
	if (anchor->watched_here && !program_has_gone)
		return (replayed || writer_has_gone) && !anchor_is_fenced(anchor->fenced.fd);
	if (!anchor_is_fenced(anchor->fenced.fd))
		return true;
	if (replayed)
		anchor_unfence(anchor->fenced.fd, anchor->fenced.minimum_hops);
	else if (writer_has_gone)
		refill_salvage(&anchor->fenced, &anchor->shm.link);
	return replayed || writer_has_gone;
}

/* A death must be seen before the anchor's reader has had time to wonder. Most keepers have one peer. */
static void await_news(int farewell)
{
	struct pollfd entries[] = { { farewell, POLLIN, 0 }, { list.anchors[0].channel, POLLRDHUP, 0 } };
	struct timespec timeout = clock_timespec(LOOK_EVERY);

	if (sys(ppoll, entries, ARRAY_LENGTH(entries), &timeout, NULL, 0) > 0 && !entries[0].revents && farewell >= 0)
		sys(ppoll, entries, 1, &timeout, NULL, 0);
}

static void keep(int farewell)
{
	hidden_lock = (struct lock)LOCK_OF(RANK_HIDDEN);
	sys(prctl, PR_SET_NAME, "fabsock-keeper");
	sys(chdir, "/");
	while (list.count) {
		long told = farewell < 0 ? 0 : sys(recvfrom, farewell, &(char){ 0 }, 1, MSG_DONTWAIT, NULL, NULL);
		bool replaced = told > 0;

		farewell = told == -EAGAIN ? farewell : -1;
		for (size_t i = list.count; i--;) {
			struct kept_anchor *anchor = &list.anchors[i];

			if (!(replaced && anchor->watched_here) && !settle(anchor, farewell < 0))
				continue;
			sys(close, anchor->fenced.writers_socket);
			sys(close, anchor->fenced.fd);
			*anchor = list.anchors[--list.count];
		}
		if (list.count)
			await_news(farewell);
	}
}

/* No other file of the program's may stay open through the keeper. */
static bool close_the_rest(int farewell)
{
	uint8_t *needed = pages_get(MOST_DESCRIPTORS);
	struct rlimit limit = { .rlim_cur = MOST_DESCRIPTORS };
	int end = farewell + 1;

	if (!needed)
		return false;
	if (farewell >= 0)
		needed[farewell] = true;
	for (struct kept_anchor *anchor = list.anchors; anchor < list.anchors + list.count; anchor++) {
		needed[anchor->fenced.fd] = needed[anchor->channel] = true;
		end = (int)most(end, most(anchor->fenced.fd, anchor->channel) + 1);
	}
	if (sys(close_range, end, UINT32_MAX, 0) && !sys(prlimit64, 0, RLIMIT_NOFILE, NULL, &limit))
		end = (int)most(end, least(limit.rlim_cur, MOST_DESCRIPTORS));
	for (int fd = 0; fd < end; fd++)
		if (!needed[fd])
			sys(close, fd);
	return true;
}

/* The program's part. */

/* Two forks, with no signal at their end, so that the program meets no child that it does not know. */
static bool spawn(int farewell)
{
	uint64_t mask = mask_exchange(UINT64_MAX);
	long child = sys(clone, 0);
	int status = -1;

	if (!child) {
		bool closed = close_the_rest(farewell);

		for (size_t i = 0; i < list.count; i++)
			copy_writers_socket(&list.anchors[i]);

		long keeper = closed ? sys(clone, 0) : -ENOMEM;

		if (!keeper)
			keep(farewell);
		sys(exit_group, keeper < 0);
	}
	if (child > 0)
		sys(wait4, child, &status, __WCLONE, NULL);
	mask_exchange(mask);
	return !status;
}

/* Returns the keeper's end, or a negative number. */
static int renew_farewell(void)
{
	int pair[2] = { -1, -1 };

	lock(&hidden_lock);
	sys(socketpair, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair);
	list.farewell = hidden_adopt(pair[0]);
	pair[1] = hidden_adopt(pair[1]);
	unlock(&hidden_lock);
	if (list.farewell < 0)
		hidden_close(&pair[1]);
	return pair[1];
}

static void dismiss(void)
{
	if (hidden_is(list.farewell))
		sys(sendto, list.farewell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
	hidden_close(&list.farewell);
}

static void unmap(const struct kept_anchor *anchor)
{
	sys(munmap, anchor->memory, shm_size(anchor->shm.link.window));
}

/* Since it was listed, the program may have closed it. Returns whether any that is left is watched here. */
static bool drop_closed(void)
{
	bool watched_here = false;

	for (size_t i = list.count; i--;) {
		struct kept_anchor *anchor = &list.anchors[i];

		if (anchor_inode(anchor->fenced.fd) == anchor->inode &&
		    anchor_inode(anchor->channel) == anchor->channel_inode) {
			sys(madvise, anchor->memory, shm_size(anchor->shm.link.window), MADV_DOFORK);
			watched_here |= anchor->watched_here;
			continue;
		}
		if (anchor_inode(anchor->fenced.fd) == anchor->inode && anchor_is_fenced(anchor->fenced.fd))
			anchor_abort(anchor->fenced.fd, false);
		unmap(anchor);
		*anchor = list.anchors[--list.count];
	}
	return watched_here;
}

void keeper_start(void)
{
	lock(&list.lock);
	bool watched_here = drop_closed();

	if (list.count)
		dismiss();

	int farewell = watched_here ? renew_farewell() : -1;
	bool started = list.count && (!watched_here || farewell >= 0) && spawn(farewell);

	hidden_close(&farewell);
	for (; list.count; list.count--) {
		if (!started)
			anchor_abort(list.anchors[list.count - 1].fenced.fd, false);
		unmap(&list.anchors[list.count - 1]);
	}
	unlock(&list.lock);
}

void keeper_dismiss(void)
{
	lock(&list.lock);
	dismiss();
	unlock(&list.lock);
}

void keeper_forget(void)
{
	list = (typeof(list)){ .lock = LOCK_OF(RANK_KEEPER), .farewell = -1 };
}
