#include "rstream/socket/lending.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/select.h>
#include <unistd.h>

#include "rstream/base/sys.h"
#include "rstream/holders/ledger.h"
#include "rstream/socket/epoll/loan.h"
#include "rstream/socket/epoll/set.h"
#include "rstream/socket/process.h"
#include "rstream/wait/service.h"

/* Whose id a key includes, as the new program sees it. */
enum starter { STARTER_SELF, STARTER_PARENT };
enum { SMALL_TABLE = 256 };

static const uint64_t FNV_BASIS = 0xcbf29ce484222325, FNV_PRIME = 0x100000001b3;

static uint64_t hash_text(uint64_t hash, const char *text)
{
	do
		hash = (hash ^ (uint8_t)*text) * FNV_PRIME;
	while (*text++);
	return hash;
}

/* One file with one environment either loads the library or does not, so no program without it has the same key. */
static uint64_t key_of(const char *path, char *const *environment, enum starter starter, long process)
{
	uint64_t hash = hash_text((FNV_BASIS ^ (2 * process + starter)) * FNV_PRIME, path);

	for (char *const *variable = environment; variable && *variable; variable++)
		hash = hash_text(hash, *variable);
	return hash;
}

bool lending_search_path(const char *name, char found[PATH_MAX])
{
	size_t size = strlen(name) + 1;

	for (const char *folder = getenv("PATH") ?: "/bin:/usr/bin";; folder++) {
		size_t length = strcspn(folder, ":");

		if (length + 1 + size > PATH_MAX)
			return false;
		memcpy(found, folder, length);
		found[length] = '/';
		memcpy(found + length + (length > 0), name, size);
		if (sys(faccessat, AT_FDCWD, found, X_OK) == 0)
			return true;
		folder += length;
		if (!*folder)
			return false;
	}
}

/* A wrong guess of the path only leaves the loan open. */
static bool name_borrower(struct borrower *borrower, enum starter starter)
{
	char found[PATH_MAX];
	bool searched = borrower->path && borrower->searched && !strchr(borrower->path, '/');

	if (!borrower->path || (searched && !lending_search_path(borrower->path, found)))
		return false;
	borrower->key = key_of(searched ? found : borrower->path, borrower->environment, starter, sys(getpid));
	return true;
}

/* Only with the first socket that needs it, so that most spawns cost nothing. */
static bool is_expected(struct borrower *borrower, enum starter starter)
{
	if (!borrower->asked && name_borrower(borrower, starter)) {
		if (borrower->in_place)
			ledger_pass_on(borrower->key);
		else
			borrower->loan = ledger_expect(borrower->key);
	}
	borrower->asked = true;
	return borrower->in_place ? borrower->key : borrower->loan;
}

static bool lend(struct stream *stream, struct borrower *borrower, enum starter starter)
{
	struct fork_share *share = &stream->share;

	if (share->borrowed)
		return is_expected(borrower, starter);
	if (borrower->in_place || stream_pin_of(stream) || anchor_state(stream->anchor.fd) == TCP_LISTEN)
		return false;
	stream_claim(stream);
	/* Settles an earlier loan, before the new entry would hide that it is repaid. */
	if (!borrower->asked)
		share_obstacle(share, stream->anchor.fd);
	if (!is_expected(borrower, starter) || !ledger_stamp(stream->anchor.fd))
		return false;

	uint64_t earlier = share->loan;

	share->loan = earlier ? least(earlier, borrower->loan) : borrower->loan;
	stream_hand_back(stream, REASON_EXEC, URGENCY_FORCED);
	return true;
}

static void lend_set(int fd, struct borrower *borrower, enum starter starter)
{
	struct set *set = borrower->in_place && name_borrower(borrower, starter) ? set_hold(fd) : NULL;

	if (!set || !loan_begin(set, fd, borrower->key))
		files_pin(fd, REASON_EXEC);
	if (set)
		set_release(set);
}

static bool is_inheritable(int fd)
{
	return sys(fcntl, fd, F_GETFD) == 0 && !table_is_replaced(fd);
}

/* All hand-backs begin before the first is awaited, so that silent peers cost one wait between them. */
static void lend_inheritable(struct borrower *borrower, enum starter starter)
{
	table_for_each(fd, file) {
		if (!is_inheritable(fd))
			continue;

		struct sock *sock = table_lock_sock(fd);

		if (!sock) {
			lend_set(fd, borrower, starter);
			continue;
		}
		if (!lend(&sock->stream, borrower, starter))
			stream_begin_pin(&sock->stream, REASON_EXEC);
		stream_unlock(&sock->stream);
	}
	for (int fd = 0; fd < table_end && service_has_run(); fd++)
		with_locked_stream(stream, fd)
			if (stream_is_engaged(stream) && is_inheritable(fd))
				stream_await_release(stream, NEVER);
}

static bool has_anything_to_lend(void)
{
	if (table_is_active())
		return table_end;
	ledger_default();
	return false;
}

void lending_before_spawn(struct borrower *borrower)
{
	if (!has_anything_to_lend())
		return;
	table_in_vfork_child();
	PROCESS_GUARDED(lend_inheritable(borrower, STARTER_PARENT));
}

static void lend_to_successor(struct borrower *borrower)
{
	lend_inheritable(borrower, STARTER_SELF);
	/* The exec closes all that was borrowed, but no later program will know to say so. */
	if (borrower->in_place && !borrower->asked)
		ledger_end_with_process();
}

void lending_before_exec(struct borrower *borrower)
{
	if (!has_anything_to_lend())
		return;
	borrower->in_place = !table_in_vfork_child();
	PROCESS_GUARDED(lend_to_successor(borrower));
}

void lending_cancel(struct borrower *borrower)
{
	if (borrower->in_place)
		PROCESS_GUARDED(ledger_stay());
	else if (borrower->loan)
		PROCESS_GUARDED(ledger_withdraw(borrower->key));
}

static char *const *first_environment;

static uint64_t key_after_exec(void)
{
	return key_of((const char *)getauxval(AT_EXECFN) ?: "", first_environment, STARTER_SELF, sys(getpid));
}

static void adopt_set(int fd)
{
	files_add_set(fd);

	struct set *set = as_set(table_peek(fd));

	if (set)
		set->exposed = set->inherited = set->unwaited = true;
}

/* Nobody lends a socket that stdio may use, so the ledger need not wait for those. */
static bool adopt(int fd)
{
	static int last_fd;
	static uint64_t last_inode;

	if (fd > STDERR_FILENO && loan_has_come(fd, key_after_exec))
		adopt_set(fd);
	if (!anchor_is_tcp(fd) || anchor_state(fd) == TCP_LISTEN || table_peek(fd))
		return true;

	uint64_t inode = anchor_inode(fd);

	/* As inetd leaves them. Other copies count as sockets of their own, which does no harm on the kernel. */
	if (inode == last_inode && last_fd <= STDERR_FILENO) {
		files_duplicate(last_fd, fd);
		return true;
	}

	struct sock *sock = files_add_socket(fd, false);

	if (!sock)
		return false;
	last_fd = fd;
	last_inode = inode;
	lock(&sock->stream.lock);
	stream_pin_new(&sock->stream, REASON_EXEC);
	sock->stream.share.borrowed = fd > STDERR_FILENO;
	files_borrowed += sock->stream.share.borrowed;
	unlock(&sock->stream.lock);
	return true;
}

static bool adopt_from_proc(void)
{
	_Alignas(struct dirent64) char names[2048];
	int folder = sys(openat, AT_FDCWD, "/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	bool complete = true;
	long length;

	if (folder < 0)
		return false;
	while ((length = sys(getdents64, folder, names, sizeof names)) > 0) {
		for (long at = 0; at < length;) {
			const struct dirent64 *entry = (struct dirent64 *)(names + at);

			if (entry->d_name[0] != '.')
				complete &= adopt((int)strtol(entry->d_name, NULL, 10));
			at += entry->d_reclen;
		}
	}
	sys(close, folder);
	return complete && !length;
}

/*
 * Most processes start with a small table of descriptors, and asking /proc would be a twentieth of their start. select
 * refuses a closed descriptor inside the table, and ignores one beyond it.
 */
static bool poll_whole_table(struct pollfd entries[SMALL_TABLE + 1])
{
	fd_set beyond;

	FD_ZERO(&beyond);
	FD_SET(SMALL_TABLE, &beyond);
	if (sys(pselect6, SMALL_TABLE + 1, NULL, NULL, &beyond, &(struct timespec){ 0 }, NULL) < 0)
		return false;
	for (int fd = 0; fd <= SMALL_TABLE; fd++)
		entries[fd] = (struct pollfd){ .fd = fd };
	return sys(ppoll, entries, SMALL_TABLE + 1, &(struct timespec){ 0 }, NULL, 0) >= 0 &&
	       entries[SMALL_TABLE].revents & POLLNVAL;
}

/* False unless every one was found and entered. */
static bool adopt_all(void)
{
	struct pollfd entries[SMALL_TABLE + 1];
	bool complete = true;

	if (!poll_whole_table(entries))
		return adopt_from_proc();
	for (int fd = 0; fd < SMALL_TABLE; fd++)
		if (!(entries[fd].revents & POLLNVAL))
			complete &= adopt(fd);
	return complete;
}

static void adopt_inherited(char *const *environment)
{
	const char *path = (const char *)getauxval(AT_EXECFN);

	first_environment = environment;
	if (!adopt_all() || !files_borrowed || !path)
		return;

	uint64_t after_exec = key_after_exec();
	uint64_t after_spawn = key_of(path, environment, STARTER_PARENT, sys(getppid));

	table_for_each(fd, file)
		if (ledger_take_over(fd, after_exec) || ledger_take_over(fd, after_spawn))
			return;
}

void lending_adopt_inherited(char *const *environment)
{
	if (load_relaxed(&table_open))
		PROCESS_GUARDED(adopt_inherited(environment));
}
