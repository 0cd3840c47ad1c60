#include "tools/measure.h"

#include <errno.h>
#include <linux/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/base/sys.h"
#include "tools/command.h"
#include "tools/survey.h"

enum { SMALL = 64, LARGE = 128 << 10, BATCH = 64, MAX_SAMPLES = 1 << 22 };
/* The first byte of a message. An ECHO is answered; a BULK is LARGE, and the others are SMALL. */
enum kind { ECHO = 'e', SINK = 's', BULK = 'b' };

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

void measure_serve(int fd)
{
	while (receive_part(fd, 0, SMALL)) {
		if (buffer[0] == ECHO && !send_message(fd, ECHO))
			return;
		if (buffer[0] == BULK && !receive_part(fd, SMALL, LARGE))
			return;
	}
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

static enum reason own_reason(void)
{
	struct survey survey = survey_take(&(struct pid_list){ &(pid_t){ getpid() }, 1 }, false);
	enum reason reason = survey.count ? survey.streams[0].row.reason : REASON_NOT_BUSY;

	survey_free(&survey);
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
	result.bytes = measure_rate(fd, duration, BULK) * LARGE;
	result.complete = result.messages > 0 && result.bytes > 0;
	result.fast = kernel_bytes(fd) - before < result.bytes * duration / SECOND / 100;
	result.reason = upgrade ? own_reason() : REASON_NONE;
	return result;
}
