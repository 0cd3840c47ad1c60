#include "tools/tally.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include "tools/command.h"

static void label(struct report_tally *tally, const struct report_address *address)
{
	tally->version = REPORT_VERSION;
	tally->token = address->token;
}

/* Linux lets a removed segment be attached for as long as anybody has it, and then nothing is left behind. */
static void open_segment(struct collector *self)
{
	int segment = shmget(IPC_PRIVATE, sizeof(struct report_tally), 0600);
	void *attached = shmat(segment, NULL, 0);

	shmctl(segment, IPC_RMID, NULL);
	self->address.segment = (unsigned)segment;
	self->attached = attached == MAP_FAILED ? NULL : attached;
	if (self->attached)
		label(self->attached, &self->address);
}

static bool open_memfd(struct collector *self)
{
	struct sockaddr_un name;
	socklen_t length = report_socket_name(&self->address, &name);

	self->memfd = memfd_create("fabsock-report", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (self->memfd < 0 || ftruncate(self->memfd, sizeof(*self->mapped)) ||
	    fcntl(self->memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW))
		return false;
	self->mapped = mmap(NULL, sizeof(*self->mapped), PROT_READ | PROT_WRITE, MAP_SHARED, self->memfd, 0);
	if (self->mapped == MAP_FAILED)
		return false;
	label(self->mapped, &self->address);
	self->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	return self->socket >= 0 && !bind(self->socket, (struct sockaddr *)&name, length);
}

void collector_open(struct collector *self)
{
	char value[80];

	if (getentropy(&self->address, sizeof(self->address)) || !open_memfd(self))
		fail(EXIT_FAILURE, "cannot set up the report: %s", strerror(errno));
	open_segment(self);
	snprintf(value, sizeof(value), "%" PRIu64 ",%" PRIu64 ",%" PRIu64, self->address.segment, self->address.socket,
		 self->address.token);
	setenv("FABSOCK_REPORT", value, 1);
}

void collector_serve(const struct collector *self)
{
	alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = { 0 };
	struct sockaddr_un sender;
	socklen_t length = sizeof(sender);
	uint64_t token = 0;

	if (recvfrom(self->socket, &token, sizeof(token), 0, (struct sockaddr *)&sender, &length) != sizeof(token) ||
	    token != self->address.token)
		return;
	struct msghdr message = {
		.msg_name = &sender, .msg_namelen = length, .msg_control = control, .msg_controllen = sizeof(control)
	};
	struct cmsghdr *header = (struct cmsghdr *)control;

	*header = (struct cmsghdr){ .cmsg_len = CMSG_LEN(sizeof(int)),
				    .cmsg_level = SOL_SOCKET,
				    .cmsg_type = SCM_RIGHTS };
	memcpy(CMSG_DATA(header), &self->memfd, sizeof(int));
	sendmsg(self->socket, &message, MSG_NOSIGNAL);
}

struct totals {
	int64_t processes, streams[PATH_COUNT], reasons[REASON_COUNT];
	uint64_t bytes[PATH_COUNT];
};

static void add_up(struct totals *totals, const struct report_tally *tally)
{
	totals->processes += tally->processes;
	for (unsigned reason = 0; reason < REASON_COUNT; reason++)
		totals->reasons[reason] += tally->reasons[reason];
	for (unsigned path = 0; path < PATH_COUNT; path++) {
		totals->streams[path] += tally->streams[path];
		for (unsigned shard = 0; shard < REPORT_SHARDS; shard++)
			totals->bytes[path] += tally->shards[shard].bytes[path];
	}
}

static bool print_path(const struct totals *totals, enum path path)
{
	char text[AMOUNT_SIZE];

	if (totals->streams[path] <= 0 && !totals->bytes[path])
		return false;
	fprintf(stderr, "  %-8s %7" PRId64 " %-7s %14" PRIu64 " bytes (%s)%s\n", path_name(path), totals->streams[path],
		totals->streams[path] == 1 ? "stream" : "streams", totals->bytes[path],
		amount(totals->bytes[path], text),
		totals->streams[path] ? "" : ", of streams that also took another path");
	return true;
}

static void print_reasons(const struct totals *totals)
{
	for (unsigned reason = 0; reason < REASON_COUNT; reason++)
		if (totals->reasons[reason] > 0)
			fprintf(stderr, "%18" PRId64 " %s: %s\n", totals->reasons[reason], reason_name(reason),
				reason_words(reason));
}

void collector_print(const struct collector *self)
{
	struct totals totals = { 0 };
	struct shmid_ds segment;
	bool any = false;

	add_up(&totals, self->mapped);
	if (self->attached)
		add_up(&totals, self->attached);
	if (!totals.processes) {
		fputs("fabsock report: no program loaded the library\n", stderr);
		return;
	}
	fputs("fabsock report:\n", stderr);
	for (enum path path = PATH_SHM; path < PATH_COUNT; path++)
		any |= print_path(&totals, path);
	any |= print_path(&totals, PATH_KERNEL);
	print_reasons(&totals);
	if (!any)
		fputs("  no TCP stream was opened\n", stderr);
	if (self->attached && !shmctl(self->address.segment, IPC_STAT, &segment) && segment.shm_nattch > 1)
		fputs("  some of the command's processes are still running; see fabsock status\n", stderr);
}
