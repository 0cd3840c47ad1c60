/* A wire with a delay, for kernels without netem: makes two TUN devices and carries packets between them.
 *
 *   wire NAME NAME ONE_WAY_MICROSECONDS
 *
 * TCP packets cross unsegmented, so that the wire carries about a gigabyte a second.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 4096, LARGEST = 65536 + 64 };

struct packet {
	int64_t due;
	int size, to;
	char bytes[LARGEST];
};

static int64_t now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static int make_device(const char *name)
{
	struct ifreq request = { .ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR };
	int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
	snprintf(request.ifr_name, IFNAMSIZ, "%s", name);
	if (fd < 0 || ioctl(fd, TUNSETIFF, &request) || ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4))
		err(1, "%s", name);
	return fd;
}

int main(int argc, char **argv)
{
	if (argc != 4)
		errx(2, "usage: wire NAME NAME ONE_WAY_MICROSECONDS");
	struct pollfd ends[] = { { make_device(argv[1]), POLLIN, 0 }, { make_device(argv[2]), POLLIN, 0 } };
	static struct packet queue[SLOTS];
	int64_t delay = atol(argv[3]) * 1000;

	prctl(PR_SET_TIMERSLACK, 1);
	puts("ready");
	fflush(stdout);
	for (uint64_t head = 0, tail = 0;;) {
		for (struct packet *p; tail < head && (p = &queue[tail % SLOTS])->due <= now(); tail++)
			if (write(p->to, p->bytes, p->size) < 0)
				continue; /* the device is down: the packet is lost */
		int64_t left = tail < head ? queue[tail % SLOTS].due - now() : 0;
		ppoll(ends, 2, tail < head ? &(struct timespec){ 0, left > 0 ? left : 0 } : NULL, NULL);
		for (int side = 0; side < 2; side++) {
			if (ends[side].revents & POLLERR)
				return 0;
			for (int burst = 0; burst < 16 && head - tail < SLOTS; burst++, head++) {
				struct packet *p = &queue[head % SLOTS];
				if ((p->size = read(ends[side].fd, p->bytes, LARGEST)) <= 0)
					break;
				p->due = now() + delay;
				p->to = ends[!side].fd;
			}
		}
	}
}
