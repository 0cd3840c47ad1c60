/* Which of the program's descriptors are TCP sockets or epoll sets that it made itself. */
#pragma once

#include "rstream/base/guard.h"
#include "rstream/stream/release.h"
#include "rstream/upgrade/syn_capture.h"
#include "rstream/upgrade/upgrade.h"

enum { TABLE_SIZE = 1 << 20 };
enum file_kind { KIND_SOCKET, KIND_SET };

/* What descriptors share. Files come from pools, so one that was found may be locked and then looked up again. */
struct file {
	enum file_kind kind;
	unsigned descriptors; /* under table_lock */
};

struct sock {
	struct file file;
	struct watch *watches;
	struct poller *pollers;
	struct stream stream;
	struct iomap_invitation invitation; /* the peer's last; under the stream's lock */
};

/* It grows under table_lock, ahead of table_end. Outgrown copies stay mapped for the readers that are in them. */
extern struct file *_Atomic *_Atomic table;
extern _Atomic int table_end; /* no entry from here on was ever filled */
extern struct lock table_lock;
/* Set once the settings are read, and cleared for good by seccomp. */
extern _Atomic bool table_open;

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declared here */
#define table_for_each(fd, file)                                                                                       \
	for (int fd = 0; fd < table_end; fd++)                                                                         \
		for (struct file *file = table[fd]; file; file = NULL)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Whether the caller is a child that shares this memory but not these descriptors. Costs a system call. */
bool table_in_vfork_child(void);
void table_adopt_process(void);
/* A vfork child has put another file on this number, so the table's entry is not what the child has there. */
void table_note_replaced(int fd);
bool table_is_replaced(int fd);

/* Whether the call comes from the library itself, libfabric, or a vfork child that has changed descriptors. */
static inline bool table_bypassed(void)
{
	return unlikely(guard.depth) || (unlikely(guard.vforked) && table_in_vfork_child());
}

/* Whether the engine has started, and the call comes from the program. */
static inline bool table_is_active(void)
{
	return load_relaxed(&table_open) && !guard.depth;
}

static inline struct file *table_peek(int fd)
{
	return (unsigned)fd < (unsigned)load_acquire(&table_end) ? load_acquire(&load_acquire(&table)[fd]) : NULL;
}

static inline struct file *table_find(int fd)
{
	struct file *file = table_peek(fd);

	return file && !table_bypassed() ? file : NULL;
}

static inline struct sock *as_sock(struct file *file)
{
	return file && file->kind == KIND_SOCKET ? container_of(file, struct sock, file) : NULL;
}

static inline struct sock *sock_of(struct stream *stream)
{
	return container_of(stream, struct sock, stream);
}

static inline bool stream_has_kernel_calls(const struct stream *stream)
{
	uint64_t kernel_calls = stream->kernel_calls;

	return CALLS_IN_KERNEL(kernel_calls, RX) || CALLS_IN_KERNEL(kernel_calls, TX);
}

/* Inside the guard. Returns the socket with its lock, or NULL. */
static inline struct sock *table_lock_sock(int fd)
{
	for (struct sock *sock; (sock = as_sock(table_peek(fd)));) {
		lock(&sock->stream.lock);
		if (likely(table_peek(fd) == &sock->file))
			return sock;
		unlock(&sock->stream.lock);
	}
	return NULL;
}

static inline struct stream *table_lock_stream(int fd)
{
	struct sock *sock = table_lock_sock(fd);

	return sock ? &sock->stream : NULL;
}

/* Inside the guard: run a statement on a socket's stream, or on each, with its lock. It must not return or break. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declared here */
#define with_locked_stream(name, fd)                                                                                   \
	for (struct stream *name = table_lock_stream(fd); name; stream_unlock(name), name = NULL)
#define for_each_locked_stream(name)                                                                                   \
	for (int each_fd = 0; each_fd < table_end; each_fd++)                                                          \
		with_locked_stream(name, each_fd)
/* NOLINTEND(bugprone-macro-parentheses) */

/* No guard, no lock: a write to the anchor was cut short, so edge-triggered watches are owed the next room. */
void watches_note_no_room(struct sock *sock);

/* Inside the guard, with no lock: whether there is an entry for this number. */
bool table_reserve(int fd);
/* With table_lock: fills an entry that has been reserved. */
void table_enter(int fd, struct file *file);
/* With table_lock: another descriptor of the file, or -1. */
int table_other_descriptor(const struct file *file, int fd);
