/*
 * The program's epoll sets, and its registrations of sockets in them.
 *
 * While a stream is engaged its watches are detached: out of the kernel's set, and served by us. A detached watch is
 * hot, and looked at on every wait, or else armed, so that the peer or the stream makes it hot again. One that
 * is found ready waits in a queue, like the kernel's ready list, until a wait has room for it.
 */
#pragma once

#include <sys/epoll.h>

#include "rstream/socket/epoll/nest.h"
#include "rstream/socket/epoll/order.h"
#include "rstream/socket/table.h"
#include "rstream/stream/ready.h"

/* Under its socket's lock, except for `next_hot` and what follows, which belong to the set's harvest. */
struct watch {
	struct watch *next;
	struct sock *sock;
	struct set *set;
	int fd;
	struct epoll_event event;
	bool detached, hot, dead;
	bool listens;
	bool spent; /* a one-shot that has fired */
	bool fresh; /* owes an edge for whatever is ready */
	bool overlaps; /* detached, but also in the kernel's set, which may still hold an edge for it */
	unsigned detached_at; /* in the set's count of moves */
	uint32_t edges, room_edges;
	uint64_t received;
	struct watch_times times;

	struct watch *next_hot;
	struct snapshot snapshot;
	uint32_t last_active; /* in the set's count of waits */
	bool unsure; /* the snapshot says nothing */
	unsigned ready; /* these three as it joined the queue */
	uint64_t ready_at, kernel_write;
};

struct set {
	struct file file;
	struct lock harvest;
	struct lock descriptor_lock; /* over fd */
	struct waiter waiter;

	/* Zeroed for each new set from here on. */
	int fd; /* -1 once closed */
	_Atomic unsigned references; /* the table's, each watch's, and each harvesting thread's */
	_Atomic unsigned members, detached, overlapping; /* watches; those of listeners are no members */
	_Atomic unsigned sleepers;
	_Atomic bool ordered; /* it has had two members at once, so their order matters */
	_Atomic int lone_fd; /* of the last member that had no other beside it */
	_Atomic unsigned moves; /* of watches between the kernel and us */
	_Atomic bool closed;
	_Atomic bool exposed; /* somebody waits on it past our sight */
	_Atomic bool inherited; /* by fork, and not used here yet */
	_Atomic bool unwaited; /* inherited, and not waited on here yet */
	bool made_elsewhere; /* by the process that this one was forked from */
	struct fork_share share;
	struct nest nest;
	_Atomic uint32_t version;
	struct watch *_Atomic incoming;
	struct watch_list hot, queue;
	uint32_t waits;
	uint64_t looked_at; /* when the kernel's set was last asked; 0 when it should be again */
	uint64_t kernel_seen; /* in ticks: what was written through the kernel before this has been reported */
	unsigned drained_at; /* `moves` when the kernel last gave all that it had */
	bool kernel_first;
};

static inline void watch_list_clear(struct watch_list *list)
{
	*list = (struct watch_list){ NULL, &list->first };
}

static inline void watch_list_append(struct watch_list *list, struct watch *watch)
{
	watch->next_hot = NULL;
	*list->end = watch;
	list->end = &watch->next_hot;
}

/* `more` is of no use afterwards. */
static inline void watch_list_join(struct watch_list *list, const struct watch_list *more)
{
	if (!more->first)
		return;
	*list->end = more->first;
	list->end = more->end;
}

static inline void watch_list_remove(struct watch_list *list, struct watch **at, struct watch *next)
{
	*at = next;
	if (!next)
		list->end = at;
}

/* Our descriptors in a set carry this, and their number, in place of the program's data. It is no valid address. */
#define SET_TAG UINT64_C(0xfab50c4b7e000000)
#define SET_TAG_MASK (~UINT64_C(0xffff))

static inline struct set *as_set(struct file *file)
{
	return file && file->kind == KIND_SET ? container_of(file, struct set, file) : NULL;
}

/* The descriptor of the inner set in this place, or -1. */
static inline int set_inner_at(const struct set *outer, unsigned place)
{
	int fd = outer->nest.inner[place] - 1;
	struct set *inner = as_set(table_peek(fd));

	return inner && inner->nest.outer == outer ? fd : -1;
}

static inline struct fork_share *share_of(struct file *file)
{
	return as_sock(file) ? &as_sock(file)->stream.share : &container_of(file, struct set, file)->share;
}

/* Inside the guard, with no lock. */
struct set *set_create(int fd);
void set_remove(int fd);
void set_expose(int fd);
/* Returns the set with a reference, made this process's own if it was inherited; or NULL. */
struct set *set_hold(int fd);
/* Before the first wait on an inherited set. */
void set_prepare_first_wait(int fd);
/* After this descriptor has become a second member. Until then the set is spared the cost of keeping order. */
void set_begin_order(struct set *set, int fd);
void set_release(struct set *set);
/* Whether no other process waits on it or has changed it. */
bool set_is_private(struct set *set);
void set_hand_back_members(struct set *set);
/* With the harvest's lock: queues the watches that are ready, and arms the others. False if a sleep could miss one. */
bool set_arm(struct set *set);
/* In a fork child. */
void set_forget(struct set *set);
void set_forget_pool(void);

/* The rest needs the socket's lock. */
int watch_control(struct sock *sock, struct set *set, int operation, int fd, struct epoll_event *event);
void watch_heat(struct watch *watch);
/* With the harvest's lock too. Ends the overlap if the kernel's set has been drained since it began. */
void watch_review_overlap(struct watch *watch);
void watch_free(struct watch *watch);
bool watches_use_descriptor(const struct sock *sock, int fd);
/* Whether a set that a relative may wait on lacks a registration of this socket. */
bool watches_owed_to_relative(const struct sock *sock);
/* Puts back those that a killed relative had taken out of the set. */
void watches_restore(struct sock *sock, const struct set *set);
bool watches_include(const struct sock *sock, const struct set *set);
void watches_drop(struct sock *sock, int fd);
void watches_forget(struct sock *sock);
void watches_forget_pool(void);

/* The watches' part in struct stream_owner. */
enum reason watches_engage(struct stream *stream);
bool watches_wait_on_anchor(struct stream *stream);
bool watches_are_contested(struct stream *stream);
void watches_disengage(struct stream *stream);
void watches_notify(struct stream *stream);

/* As in the kernel, a look that finds no room earns an edge when there is some. */
static inline void watches_note_look(struct sock *sock, unsigned events, unsigned ready)
{
	if (unlikely(events & WRITABLE && !(ready & WRITABLE)))
		sock->stream.waiting.room_edges++;
}

/* A thread that waits in poll on an engaged stream. */
struct poller {
	struct poller *next;
	struct waiter *waiter;
};
