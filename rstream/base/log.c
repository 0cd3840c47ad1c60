#include "rstream/base/log.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/mask.h"
#include "rstream/base/settings.h"
#include "rstream/base/sys.h"

enum { LINE_SIZE = 768, LOCK_ATTEMPTS = 100 };

struct line {
	char text[LINE_SIZE];
	size_t length;
};

const char *endpoint_name(const struct in6_addr *address, uint16_t port, char text[ENDPOINT_NAME_SIZE])
{
	char host[INET6_ADDRSTRLEN];

	if (IN6_IS_ADDR_V4MAPPED(address))
		snprintf(text, ENDPOINT_NAME_SIZE, "%u.%u.%u.%u:%u", address->s6_addr[12], address->s6_addr[13],
			 address->s6_addr[14], address->s6_addr[15], port);
	else
		snprintf(text, ENDPOINT_NAME_SIZE, "[%s]:%u", inet_ntop(AF_INET6, address, host, sizeof(host)), port);
	return text;
}

__attribute__((format(printf, 2, 0))) static void append_list(struct line *line, const char *format, va_list values)
{
	int added = vsnprintf(line->text + line->length, LINE_SIZE - line->length, format, values);

	if (added > 0)
		line->length = least(line->length + added, LINE_SIZE - 1);
}

__attribute__((format(printf, 2, 3))) static void append(struct line *line, const char *format, ...)
{
	va_list values;

	va_start(values, format);
	append_list(line, format, values);
	va_end(values);
}

__attribute__((format(printf, 3, 0))) static void finish(struct line *line, const struct tuple *tuple,
							 const char *format, va_list values)
{
	char local[ENDPOINT_NAME_SIZE], peer[ENDPOINT_NAME_SIZE];

	if (tuple)
		append(line, "%s -> %s: ", endpoint_name(&tuple->local, tuple->local_port, local),
		       endpoint_name(&tuple->peer, tuple->peer_port, peer));
	append_list(line, format, values);
	line->text[line->length++] = '\n';
}

/* A reader that has gone must not kill the program with SIGPIPE. */
static void write_line(int fd, const struct line *line)
{
	const uint64_t broken_pipe = mask_bit(SIGPIPE);
	const struct timespec at_once = { 0 };
	uint64_t mask = 0, pending = 0;

	sys(rt_sigprocmask, SIG_BLOCK, &broken_pipe, &mask, sizeof(mask));
	sys(rt_sigpending, &pending, sizeof(pending));
	if (sys(write, fd, line->text, line->length) == -EPIPE && !(pending & broken_pipe))
		sys(rt_sigtimedwait, &broken_pipe, NULL, &at_once, sizeof(broken_pipe));
	mask_exchange(mask);
}

/* Under inetd stderr is the program's TCP connection, where no byte of ours may go. */
static void write_to_stderr(const struct line *line)
{
	int protocol = 0;
	socklen_t length = sizeof(protocol);

	sys(getsockopt, STDERR_FILENO, SOL_SOCKET, SO_PROTOCOL, &protocol, &length);
	if (protocol != IPPROTO_TCP)
		write_line(STDERR_FILENO, line);
}

/* The caller may hold hidden_lock itself, so the wait for it is bounded. */
static bool borrow_lowest_descriptor(void)
{
	for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
		if (lock_try(&hidden_lock))
			return true;
		sys(sched_yield);
	}
	return false;
}

static void write_to_file(const struct line *line)
{
	bool locked = borrow_lowest_descriptor();
	int fd = sys(openat, AT_FDCWD, settings.log_file,
		     O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0600);

	if (fd >= 0) {
		write_line(fd, line);
		sys(close, fd);
	}
	if (locked)
		unlock(&hidden_lock);
	if (fd < 0)
		write_to_stderr(line);
}

void log_trace(const struct tuple *tuple, const char *format, ...)
{
	if (likely(!settings.log))
		return;
	int saved = errno;
	struct line line = { .length = 0 };
	struct timespec now;
	va_list values;

	now = kernel_clock(CLOCK_REALTIME);
	append(&line, "fabsock[%ld] %02ld:%02ld:%02ld.%06ld ", sys(getpid), now.tv_sec / 3600 % 24,
	       now.tv_sec / 60 % 60, now.tv_sec % 60, now.tv_nsec / 1000);
	errno = saved;
	va_start(values, format);
	finish(&line, tuple, format, values);
	va_end(values);
	if (settings.log_file[0])
		write_to_file(&line);
	else
		write_to_stderr(&line);
	errno = saved;
}

void log_alert(const struct tuple *tuple, const char *format, ...)
{
	int saved = errno;
	struct line line = { .length = 0 };
	va_list values;

	append(&line, "fabsock: ");
	va_start(values, format);
	finish(&line, tuple, format, values);
	va_end(values);
	write_to_stderr(&line);
	errno = saved;
}
