#include "tests/lib/namespaces.h"

#include <net/if.h>
#include <stdarg.h>

static int hosts[2];

void set_loopback(bool up)
{
	struct ifreq loopback = { .ifr_name = "lo", .ifr_flags = up ? IFF_UP : 0 };
	int fd = MUST(socket(AF_INET, SOCK_DGRAM, 0));

	MUST(ioctl(fd, SIOCSIFFLAGS, &loopback));
	close(fd);
}

bool isolate_network(void)
{
	if (unshare(CLONE_NEWNET))
		return false;
	set_loopback(true);
	return true;
}

void host_enter(enum host host)
{
	MUST(setns(hosts[host], CLONE_NEWNET));
}

void run_on(enum host host, const char *format, ...)
{
	char command[512];
	va_list values;

	va_start(values, format);
	vsnprintf(command, sizeof(command), format, values);
	va_end(values);
	host_enter(host);
	/* NOLINTNEXTLINE(cert-env33-c) */
	if (system(command))
		fail("this failed: %s", command);
}

void hosts_make(void)
{
	for (enum host host = SERVER; host <= CLIENT; host++) {
		CHECK(isolate_network());
		hosts[host] = MUST(open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC));
	}
	run_on(SERVER, "ip link add wire type veth peer name wire netns /proc/%d/fd/%d", getpid(), hosts[CLIENT]);
	for (enum host host = SERVER; host <= CLIENT; host++)
		run_on(host, "ip address add 192.0.2.%d/24 dev wire && ip link set wire up", host + 1);
}
