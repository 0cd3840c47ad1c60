#include "rstream/socket/table.h"

#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/socket/set.h"

struct file *_Atomic table[TABLE_SIZE];
_Atomic int table_end;
struct lock table_lock;
_Atomic bool table_open;

static struct pool socks = POOL_OF(struct sock);
static long process;

void table_adopt_process(void)
{
	process = sys(getpid);
	guard.vforked = false;
}

bool table_in_vfork_child(void)
{
	return guard.vforked = sys(getpid) != process;
}

static void set_entry(int fd, struct file *file)
{
	file->descriptors++;
	table_end = most(table_end, fd + 1);
	store_release(&table[fd], file);
}

void table_add(int fd, struct file *file)
{
	table_remove_stale(fd);
	lock(&table_lock);
	set_entry(fd, file);
	unlock(&table_lock);
}

struct sock *table_add_socket(int fd, bool connector)
{
	struct sock *sock = fd < TABLE_SIZE ? pool_get(&socks) : NULL;

	if (!sock) {
		table_remove_stale(fd);
		return NULL;
	}
	lock(&sock->stream.lock);
	sock->watches = NULL;
	sock->pollers = NULL;
	stream_init(&sock->stream, fd, connector);
	if (fd <= 2)
		sock->stream.pin = REASON_STDIO;
	unlock(&sock->stream.lock);
	table_add(fd, &sock->file);
	return sock;
}

void owner_free(struct stream *stream)
{
	pool_put(&socks, sock_of(stream));
}

void table_duplicate(int fd, int copy)
{
	if (copy <= 2 || copy >= TABLE_SIZE)
		table_pin(fd, copy <= 2 ? REASON_STDIO : REASON_DESCRIPTORS);
	table_remove_stale(copy);
	lock(&table_lock);
	if (table_peek(fd) && copy < TABLE_SIZE)
		set_entry(copy, table[fd]);
	unlock(&table_lock);
}

int table_other_descriptor(const struct file *file, int fd)
{
	for (int other = 0; other < table_end; other++)
		if (other != fd && table[other] == file)
			return other;
	return -1;
}

static void remove_socket(struct sock *sock, int fd)
{
	struct stream *stream = &sock->stream;

	/* The kernel keeps a registration whose descriptor is closed, and nobody could change it any more. */
	if (load_relaxed(&table[fd]) == &sock->file && sock->watches && watches_use_descriptor(sock, fd)) {
		lock(&table_lock);
		bool shared = sock->file.descriptors > 1;

		unlock(&table_lock);
		if (shared)
			stream_pin(stream, REASON_EPOLL);
	}
	lock(&table_lock);
	bool present = table[fd] == &sock->file, last = present && --sock->file.descriptors == 0;
	int other = present && !last && stream->fd == fd ? table_other_descriptor(&sock->file, fd) : -1;

	if (present)
		store_relaxed(&table[fd], NULL);
	unlock(&table_lock);
	if (present)
		watches_drop(sock, fd);
	if (other >= 0)
		stream_move(stream, other);
	if (last)
		stream_close(stream);
}

void table_remove(int fd)
{
	if (!table_peek(fd))
		return;

	struct sock *sock = table_lock_sock(fd);

	if (sock) {
		remove_socket(sock, fd);
		stream_unlock(&sock->stream);
	} else {
		set_remove(fd);
	}
}

void table_remove_stale(int fd)
{
	struct sock *sock = table_lock_sock(fd);

	if (sock) {
		lock(&table_lock);
		if (sock->stream.fd == fd)
			sock->stream.fd = table_other_descriptor(&sock->file, fd);
		unlock(&table_lock);
		unlock(&sock->stream.lock);
	}
	table_remove(fd);
}

void table_pin(int fd, enum reason reason)
{
	struct sock *sock = table_lock_sock(fd);

	if (sock) {
		stream_pin(&sock->stream, reason);
		stream_unlock(&sock->stream);
	} else {
		set_expose(fd);
	}
}

void table_forget_pools(void)
{
	socks = (struct pool)POOL_OF(struct sock);
}
