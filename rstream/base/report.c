#include "rstream/base/report.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>

#include "rstream/base/log.h"
#include "rstream/base/sys.h"

_Static_assert((int)PATH_COUNT <= REPORT_PATHS && (int)REASON_COUNT <= REPORT_REASONS, "the tally is too small");

static struct report_tally *tally;

socklen_t report_socket_name(const struct report_address *address, struct sockaddr_un *name)
{
	*name = (struct sockaddr_un){ .sun_family = AF_UNIX };
	int length =
		snprintf(name->sun_path + 1, sizeof(name->sun_path) - 1, "fabsock-report-%" PRIx64, address->socket);

	return offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

static bool is_named_by(const struct report_tally *found, const struct report_address *address)
{
	return found->version == REPORT_VERSION && found->token == address->token;
}

/* In another IPC namespace, or after the command has ended, the number may name a stranger's segment. */
static struct report_tally *attach_segment(const struct report_address *address)
{
	struct shmid_ds segment;

	if (shmctl(address->segment, IPC_STAT, &segment) || segment.shm_segsz != sizeof(*tally))
		return NULL;
	struct report_tally *found = shmat(address->segment, NULL, 0);

	if (found == MAP_FAILED)
		return NULL;
	if (is_named_by(found, address))
		return found;
	shmdt(found);
	return NULL;
}

static int receive_descriptor(int channel)
{
	alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = { 0 };
	struct msghdr message = { .msg_control = control, .msg_controllen = CMSG_LEN(sizeof(int)) };
	struct pollfd readable = { .fd = channel, .events = POLLIN };
	struct timespec patience = { .tv_sec = 2 };
	int fd = -1;

	sys(ppoll, &readable, 1, &patience);
	if (sys(recvmsg, channel, &message, MSG_CMSG_CLOEXEC) < 0)
		return -1;
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);

	if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof(int)))
		memcpy(&fd, CMSG_DATA(header), sizeof(fd));
	return fd;
}

static int request_memfd(const struct report_address *address)
{
	struct sockaddr_un name, automatic = { .sun_family = AF_UNIX };
	socklen_t length = report_socket_name(address, &name);
	int channel = sys(socket, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK), fd = -1;

	if (channel < 0)
		return -1;
	if (!sys(bind, channel, &automatic, sizeof(sa_family_t)) && !sys(connect, channel, &name, length) &&
	    sys(write, channel, &address->token, sizeof(address->token)) > 0)
		fd = receive_descriptor(channel);
	sys(close, channel);
	return fd;
}

static struct report_tally *map_memfd(const struct report_address *address)
{
	struct report_tally *found = MAP_FAILED;
	int fd = request_memfd(address);
	struct stat file;

	if (fd < 0)
		return NULL;
	long seals = sys(fcntl, fd, F_GET_SEALS);

	if (seals > 0 && seals & F_SEAL_SHRINK && !sys(fstat, fd, &file) && file.st_size == sizeof(*tally))
		found = mmap(NULL, sizeof(*tally), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	sys(close, fd);
	if (found == MAP_FAILED)
		return NULL;
	if (is_named_by(found, address))
		return found;
	munmap(found, sizeof(*tally));
	return NULL;
}

void report_join(const struct report_address *address)
{
	int saved = errno;

	if (tally)
		return;
	tally = attach_segment(address) ?: map_memfd(address);
	if (tally)
		tally->processes++;
	errno = saved;
}

bool report_wanted(void)
{
	return tally;
}

void report_stream(enum path path, enum reason reason)
{
	if (!tally || path >= PATH_COUNT || reason >= REASON_COUNT)
		return;
	tally->streams[path]++;
	if (path == PATH_KERNEL)
		tally->reasons[reason]++;
}

void report_retract(enum reason reason)
{
	if (!tally || reason >= REASON_COUNT)
		return;
	tally->streams[PATH_KERNEL]--;
	tally->reasons[reason]--;
}

void report_bytes(enum path path, uint64_t bytes)
{
	if (!tally || path >= PATH_COUNT)
		return;
	int saved = errno;
	unsigned shard = (unsigned)sched_getcpu() % REPORT_SHARDS;

	atomic_fetch_add_explicit(&tally->shards[shard].bytes[path], bytes, memory_order_relaxed);
	errno = saved;
}
