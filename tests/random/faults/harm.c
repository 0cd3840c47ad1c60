/* Harm that is done to a child from outside: failed system calls and cut sockets. */
#include <dirent.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <sys/syscall.h>

#include "tests/random/faults/faults.h"

/* The calls that may fail in a healthy program when the machine runs short, and how. */
static const struct {
	int number, error;
	bool is_memory;
} failures[] = {
	{ SYS_mmap, ENOMEM, true },	  { SYS_mprotect, ENOMEM, true },    { SYS_memfd_create, ENOMEM, true },
	{ SYS_ftruncate, ENOMEM, true },  { SYS_clone, EAGAIN, true },	     { SYS_clone3, EAGAIN, true },
	{ SYS_socket, ENFILE, false },	  { SYS_socketpair, ENFILE, false }, { SYS_accept4, ENFILE, false },
	{ SYS_openat, ENFILE, false },	  { SYS_eventfd2, ENFILE, false },   { SYS_epoll_create1, ENFILE, false },
	{ SYS_epoll_ctl, ENOSPC, false }, { SYS_bind, ENOMEM, false },	     { SYS_connect, ENOBUFS, false },
	{ SYS_sendmsg, ENOBUFS, false },  { SYS_sendto, ENOBUFS, false },    { SYS_sendmmsg, ENOBUFS, false },
};

struct supervisor {
	int fd;
	pthread_t thread;
	_Atomic unsigned rarity, failed;
	_Atomic bool only_memory, stopping;
};

static int copy_descriptor(pid_t child, int fd)
{
	int process = syscall(SYS_pidfd_open, child, 0), copy = syscall(SYS_pidfd_getfd, process, fd, 0);

	close(process);
	return copy;
}

void supervisor_submit(struct board *board)
{
	struct sock_filter program[ARRAY_LENGTH(failures) + 3] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		[ARRAY_LENGTH(failures) + 1] = BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET, SECCOMP_RET_USER_NOTIF),
	};

	for (unsigned i = 0; i < ARRAY_LENGTH(failures); i++)
		program[i + 1] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, failures[i].number,
							      ARRAY_LENGTH(failures) - i, 0);
	uint32_t ticket = board->supervised + 1;

	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	word_set(&board->supervisor_fd, syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER,
						&(struct sock_fprog){ ARRAY_LENGTH(program), program }));
	word_await(&board->supervised, ticket, NEVER);
}

static int choose_error(struct supervisor *supervisor, int number, uint64_t *dice)
{
	unsigned rarity = supervisor->rarity, i = 0;

	while (failures[i].number != number)
		i++;
	/* A sanitizer's runtime ends the process when it cannot map memory for itself. */
	if (SANITIZED && (number == SYS_mmap || number == SYS_mprotect))
		return 0;
	if (!rarity || (supervisor->only_memory && !failures[i].is_memory) || random_below(dice, rarity))
		return 0;
	supervisor->failed++;
	return failures[i].error;
}

static void *supervise(void *argument)
{
	struct supervisor *supervisor = argument;
	struct pollfd entry = { supervisor->fd, POLLIN, 0 };
	uint64_t dice = 0;

	while (poll(&entry, 1, 100) >= 0 && !supervisor->stopping && !(entry.revents & POLLHUP)) {
		struct seccomp_notif call = { 0 };

		if (!entry.revents || ioctl(supervisor->fd, SECCOMP_IOCTL_NOTIF_RECV, &call))
			continue;
		int error = choose_error(supervisor, call.data.nr, &dice);

		ioctl(supervisor->fd, SECCOMP_IOCTL_NOTIF_SEND,
		      &(struct seccomp_notif_resp){ call.id, 0, -error, error ? 0 : SECCOMP_USER_NOTIF_FLAG_CONTINUE });
	}
	return NULL;
}

struct supervisor *supervisor_start(struct board *board, pid_t child)
{
	word_await(&board->supervisor_fd, 1, NEVER);
	int fd = copy_descriptor(child, board->supervisor_fd);

	if (fd < 0)
		return NULL;
	struct supervisor *supervisor = calloc(1, sizeof(*supervisor));

	CHECK(supervisor);
	supervisor->fd = fd;
	CHECK(pthread_create(&supervisor->thread, NULL, supervise, supervisor) == 0);
	word_set(&board->supervised, board->supervised + 1);
	return supervisor;
}

unsigned supervisor_fail(struct supervisor *supervisor, unsigned rarity, bool only_memory)
{
	supervisor->only_memory = only_memory;
	supervisor->rarity = rarity;
	return atomic_exchange(&supervisor->failed, 0);
}

void supervisor_stop(struct supervisor *supervisor)
{
	supervisor->stopping = true;
	pthread_join(supervisor->thread, NULL);
	close(supervisor->fd);
	free(supervisor);
}

static int option(int fd, int name)
{
	int value = -1;

	getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){ sizeof(value) });
	return value;
}

static bool cut_socket(int fd, enum cut cut)
{
	struct sock_filter drop = BPF_STMT(BPF_RET, 0);
	int domain = option(fd, SO_DOMAIN), type = option(fd, SO_TYPE);

	if (option(fd, SO_ACCEPTCONN))
		return false;
	if (cut == CUT_CONTROL)
		return domain == AF_UNIX && type == SOCK_SEQPACKET && shutdown(fd, SHUT_RDWR) == 0;
	if (domain != AF_INET && domain != AF_INET6)
		return false;
	if (cut == CUT_RESET && type == SOCK_STREAM)
		return connect(fd, &(struct sockaddr){ AF_UNSPEC, { 0 } }, sizeof(struct sockaddr)) == 0;
	return setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &(struct sock_fprog){ 1, &drop },
			  sizeof(struct sock_fprog)) == 0;
}

static bool is_anchor(int copy, const int *anchors, unsigned anchor_count)
{
	for (unsigned i = 0; i < anchor_count; i++)
		if (inode_of(copy) == inode_of(anchors[i]))
			return true;
	return false;
}

unsigned cut_sockets(pid_t child, enum cut cut, const struct report *streams, unsigned stream_count)
{
	int anchors[MOST_STREAMS];
	bool all_open = true;
	unsigned count = 0;
	char path[32];

	for (unsigned i = 0; i < stream_count; i++)
		all_open &= (anchors[i] = copy_descriptor(child, streams[i].fd)) >= 0;
	snprintf(path, sizeof(path), "/proc/%d/fd", child);
	DIR *listing = opendir(path);

	CHECK(listing);
	for (struct dirent *entry; all_open && (entry = readdir(listing));) {
		int number = atoi(entry->d_name), copy = number > STDERR_FILENO ? copy_descriptor(child, number) : -1;

		if (copy < 0)
			continue;
		count += !is_anchor(copy, anchors, stream_count) && cut_socket(copy, cut);
		close(copy);
	}
	closedir(listing);
	for (unsigned i = 0; i < stream_count; i++)
		close(anchors[i]);
	return count;
}
