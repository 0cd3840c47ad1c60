#include "tools/measure.h"

#include <errno.h>
#include <linux/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/base/sys.h"
#include "tools/census.h"
#include "tools/command.h"

enum { SMALL = 64, LARGE = 128 << 10, BATCH = 64, MAX_SAMPLES = 1 << 22 };
/* The first byte of a message. An ECHO is answered; a BULK is LARGE, and the others are SMALL. */
enum kind {
	ECHO = 'e',
	SINK = 's',
	BULK = 'b',
	CPU = 'c', /* answered with the server's CPU time, at CPU_AT */
	MANY = 'm', /* more streams come; the next message on this one ends them */
};

enum { CPU_AT = 8 };

/* The further streams, and the set that waits for them. */
struct many {
	int set, count, fds[MEASURE_STREAMS];
};

static const uint64_t upgrade_patience = 10 * SECOND;
static _Alignas(4096) char buffer[LARGE];

static bool send_message(int fd, enum kind kind)
{
	size_t size = kind == BULK ? LARGE : SMALL;

	buffer[0] = kind;
	for (size_t done = 0; done < size;) {
		ssize_t sent = send(fd, buffer + done, size - done, MSG_NOSIGNAL);

		if (sent < 0 && errno != EINTR)
			return false;
		done += sent > 0 ? sent : 0;
	}
	return true;
}

static bool receive_part(int fd, size_t from, size_t until)
{
	while (from < until) {
		ssize_t received = recv(fd, buffer + from, until - from, 0);

		if (received == 0 || (received < 0 && errno != EINTR))
			return false;
		from += received > 0 ? received : 0;
	}
	return true;
}

static uint64_t own_cpu(void)
{
	struct timespec time = { 0 };

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
	return time.tv_sec * SECOND + time.tv_nsec;
}

static bool watch(const struct many *many, int fd)
{
	return !epoll_ctl(many->set, EPOLL_CTL_ADD, fd, &(struct epoll_event){ EPOLLIN, { .fd = fd } });
}

static bool add_stream(struct many *many, int fd)
{
	if (fd < 0)
		return false;
	many->fds[many->count++] = fd;
	return !setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)) && watch(many, fd);
}

static void close_many(struct many *many)
{
	close(many->set);
	while (many->count)
		close(many->fds[--many->count]);
}

static bool answer(int fd)
{
	if (buffer[0] == CPU)
		memcpy(buffer + CPU_AT, &(uint64_t){ own_cpu() }, sizeof(uint64_t));
	return (buffer[0] != ECHO && buffer[0] != CPU) || send_message(fd, buffer[0]);
}

static void serve_many(int first, int listener)
{
	struct many many = { .set = epoll_create1(0) };
	struct epoll_event events[MEASURE_STREAMS];

	for (bool going = watch(&many, first) && watch(&many, listener); going;) {
		int ready = epoll_wait(many.set, events, MEASURE_STREAMS, -1);

		for (int index = 0; going && index < ready; index++) {
			int fd = events[index].data.fd;

			if (fd == listener)
				going = add_stream(&many, accept(listener, NULL, NULL)) &&
					(many.count < MEASURE_STREAMS || !epoll_ctl(many.set, EPOLL_CTL_DEL, fd, NULL));
			else
				going = fd != first && receive_part(fd, 0, SMALL) && answer(fd);
		}
	}
	close_many(&many);
}

void measure_serve(int fd, int listener)
{
	while (receive_part(fd, 0, SMALL) && answer(fd)) {
		if (buffer[0] == MANY)
			serve_many(fd, listener);
		else if (buffer[0] == BULK && !receive_part(fd, SMALL, LARGE))
			return;
	}
}

/* Nanoseconds that the two ends have used so far, or 0 if the connection failed. */
static uint64_t both_cpus(int fd)
{
	uint64_t theirs;

	if (!send_message(fd, CPU) || !receive_part(fd, 0, SMALL))
		return 0;
	memcpy(&theirs, buffer + CPU_AT, sizeof(theirs));
	return theirs + own_cpu();
}

static bool round_trip(int fd)
{
	return send_message(fd, ECHO) && receive_part(fd, 0, SMALL);
}

static uint64_t kernel_bytes(int fd)
{
	struct tcp_info info = { 0 };
	socklen_t length = sizeof(info);

	sys(getsockopt, fd, IPPROTO_TCP, TCP_INFO, &info, &length);
	return info.tcpi_bytes_acked + info.tcpi_bytes_received;
}

/* The first that any stream has. */
static enum reason own_reason(void)
{
	struct census census = census_take(&(struct pid_list){ &(pid_t){ getpid() }, 1 }, false);
	enum reason reason = census.count ? REASON_NONE : REASON_NOT_BUSY;

	for (size_t index = 0; index < census.count && reason == REASON_NONE; index++)
		reason = census.streams[index].row.reason;
	census_free(&census);
	return reason;
}

static bool may_yet_upgrade(enum reason reason)
{
	return reason == REASON_NONE || reason == REASON_NOT_BUSY || reason == REASON_UPGRADING ||
	       reason == REASON_NO_PEER;
}

static bool await_upgrade(int fd, struct measurement *result)
{
	uint64_t deadline = clock_now() + upgrade_patience;

	do {
		uint64_t before = kernel_bytes(fd);

		for (int count = 0; count < BATCH; count++)
			if (!round_trip(fd))
				return false;
		result->fast = kernel_bytes(fd) == before;
		result->reason = own_reason();
	} while (!result->fast && may_yet_upgrade(result->reason) && clock_left(deadline));
	return true;
}

static int compare_times(const void *first, const void *second)
{
	uint32_t a = *(const uint32_t *)first, b = *(const uint32_t *)second;

	return (a > b) - (a < b);
}

static bool measure_latency(int fd, uint64_t duration, struct measurement *result)
{
	uint32_t *times = resize(NULL, MAX_SAMPLES, sizeof(*times));
	uint64_t now = clock_now(), deadline = now + duration;
	size_t count = 0;
	bool working;

	do {
		uint64_t start = now;

		working = round_trip(fd);
		now = clock_now();
		times[count++] = least(now - start, UINT32_MAX);
	} while (working && now < deadline && count < MAX_SAMPLES);
	qsort(times, count, sizeof(*times), compare_times);
	size_t median = count / 2, p99 = count * 99 / 100, p999 = count * 999 / 1000;

	result->median = times[median] / 1e3;
	result->p99 = times[p99] / 1e3;
	result->p999 = times[p999] / 1e3;
	free(times);
	return working;
}

/* Messages a second, up to the moment when the peer has read the last; 0 if the connection failed. */
static double measure_rate(int fd, uint64_t duration, enum kind kind)
{
	uint64_t start = clock_now(), count = 0;

	do {
		for (int batch = 0; batch < BATCH; batch++, count++)
			if (!send_message(fd, kind))
				return 0;
	} while (clock_left(start + duration));
	return round_trip(fd) ? (double)count * SECOND / (clock_now() - start) : 0;
}

/* Keeps a request under way on each stream until the deadline. Returns how many were answered, or 0. */
static uint64_t run_requests(const struct many *many, uint64_t deadline)
{
	struct epoll_event events[MEASURE_STREAMS];
	uint64_t sent = 0, answered = 0;

	for (; sent < MEASURE_STREAMS; sent++)
		if (!send_message(many->fds[sent], ECHO))
			return 0;
	while (answered < sent) {
		int ready = epoll_wait(many->set, events, MEASURE_STREAMS, -1);
		bool more = clock_left(deadline);

		for (int index = 0; index < ready; index++, answered++, sent += more)
			if (!receive_part(events[index].data.fd, 0, SMALL) ||
			    (more && !send_message(events[index].data.fd, ECHO)))
				return 0;
	}
	return answered;
}

static uint64_t kernel_bytes_of_many(const struct many *many)
{
	uint64_t sum = 0;

	for (int index = 0; index < many->count; index++)
		sum += kernel_bytes(many->fds[index]);
	return sum;
}

/* Each waits for an answer, so that the listener's queue never overflows. */
static bool open_many(struct many *many, int first)
{
	struct sockaddr_storage peer = { 0 };
	socklen_t length = sizeof(peer);

	if (getpeername(first, (struct sockaddr *)&peer, &length) || !send_message(first, MANY))
		return false;
	while (many->count < MEASURE_STREAMS) {
		int fd = socket(peer.ss_family, SOCK_STREAM, 0);

		if (!add_stream(many, fd) || connect(fd, (struct sockaddr *)&peer, length) || !round_trip(fd))
			return false;
	}
	return true;
}

static void measure_requests(const struct many *many, uint64_t duration, bool upgrade, struct measurement *result)
{
	uint64_t deadline = clock_now() + upgrade_patience, before;

	do {
		before = kernel_bytes_of_many(many);
		if (!run_requests(many, clock_now() + 10 * MILLISECOND))
			return;
	} while (upgrade && kernel_bytes_of_many(many) != before && clock_left(deadline));
	before = kernel_bytes_of_many(many);
	uint64_t cpu = both_cpus(many->fds[0]), start = clock_now(), count = run_requests(many, start + duration);

	if (!count)
		return;
	result->requests = (double)count * SECOND / (clock_now() - start);
	result->request_cpu = (both_cpus(many->fds[0]) - cpu) / 1e3 / count;
	result->fast &= kernel_bytes_of_many(many) - before < count * SMALL / 100;
}

struct measurement measure(int fd, uint64_t duration, bool upgrade, void (*progress)(const char *step))
{
	struct measurement result = { 0 };

	progress("connecting");
	if (upgrade && !await_upgrade(fd, &result))
		return result;
	result.complete = upgrade && !result.fast;
	if (result.complete)
		return result;
	uint64_t before = kernel_bytes(fd);

	progress("latency");
	if (!measure_latency(fd, duration, &result))
		return result;
	progress("message rate");
	result.messages = measure_rate(fd, duration, SINK);
	progress("throughput");
	uint64_t cpu = both_cpus(fd), start = clock_now();
	double bytes = measure_rate(fd, duration, BULK) * LARGE;

	if (!(result.messages > 0 && bytes > 0))
		return result;
	double moved = bytes * (clock_now() - start) / SECOND;

	result.megabytes = bytes / 1e6;
	result.bulk_cpu = (both_cpus(fd) - cpu) / moved;
	result.fast = kernel_bytes(fd) - before < bytes * duration / SECOND / 100;
	result.reason = upgrade && !result.fast ? own_reason() : REASON_NONE;
	progress("many streams");
	struct many many = { .set = epoll_create1(0) };

	if (open_many(&many, fd))
		measure_requests(&many, duration, upgrade, &result);
	if (upgrade && !result.fast && result.reason == REASON_NONE)
		result.reason = own_reason();
	result.complete = result.requests > 0 && round_trip(fd);
	close_many(&many);
	return result;
}
