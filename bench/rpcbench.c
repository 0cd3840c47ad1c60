/* An ordinary request and reply service and its load, which know nothing of the interposer. Every reply is checked.
 *
 *   rpcbench serve ADDRESS epoll|threads
 *   rpcbench load ADDRESS epoll|threads|pool|beside CONNECTIONS REPLY_BYTES GAP_US LIFETIME WARM_UP SECONDS
 *
 * ADDRESS   IPV4:PORT, or the path of a Unix socket
 * epoll     one thread keeps a request outstanding on every connection
 * threads   a blocking thread for each connection
 * pool      one blocking thread takes the connections in turn
 * beside    the same, while another thread fetches replies of 1 MiB, which are not counted
 * GAP_US    sleep between a reply and the next request (threads and pool)
 * LIFETIME  requests before a connection is replaced; 0 keeps it
 * The load prints JSON: requests a second, latency percentiles, and both ends' CPU time for a request.
 */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { LARGEST_REPLY = 4 << 20, BULK_REPLY = 1 << 20, MOST_SAMPLES = 1 << 24, EVENTS = 256 };

/* A reply begins with a copy of its request and ends with the serial's low byte. */
struct request {
	uint64_t serial, reply_bytes, wants_cpu, cpu;
	char padding[32];
};

struct connection {
	int fd;
	uint64_t serial, sent_at;
};

static struct sockaddr_storage address;
static socklen_t address_size;
static long connections, reply_bytes, gap, lifetime;
static _Atomic bool measuring, finished;
static _Atomic size_t served;
static uint32_t *samples;

static uint64_t now(clockid_t clock)
{
	struct timespec t;
	clock_gettime(clock, &t);
	return t.tv_sec * 1000000000ULL + t.tv_nsec;
}

static void parse_address(char *text)
{
	char *colon = strrchr(text, ':');
	if (colon) {
		struct sockaddr_in *in = (void *)&address;
		*in = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(atoi(colon + 1)) };
		*colon = 0;
		if (inet_pton(AF_INET, text, &in->sin_addr) != 1)
			errx(2, "bad address");
		address_size = sizeof *in;
	} else {
		struct sockaddr_un *un = (void *)&address;
		un->sun_family = AF_UNIX;
		snprintf(un->sun_path, sizeof un->sun_path, "%s", text);
		address_size = sizeof *un;
	}
}

static int no_delay(int fd)
{
	if (fd < 0)
		err(1, "socket");
	if (address.ss_family == AF_INET)
		setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	return fd;
}

static bool move_all(int fd, void *buffer, size_t size, bool out)
{
	for (ssize_t moved; size; buffer = (char *)buffer + moved, size -= moved)
		if ((moved = out ? write(fd, buffer, size) : read(fd, buffer, size)) <= 0)
			return false;
	return true;
}

static void watch(int set, int fd, uint64_t data)
{
	if (epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){ EPOLLIN, { .u64 = data } }))
		err(1, "epoll_ctl");
}

static void start(void *(*function)(void *), long argument)
{
	pthread_t thread;
	if (pthread_create(&thread, NULL, function, (void *)argument) || pthread_detach(thread))
		errx(1, "no thread");
}

static bool answer(int fd, char *buffer)
{
	struct request *request = (void *)buffer;
	if (!move_all(fd, request, sizeof *request, false) || request->reply_bytes > LARGEST_REPLY)
		return false;
	if (request->wants_cpu)
		request->cpu = now(CLOCK_PROCESS_CPUTIME_ID);
	buffer[request->reply_bytes - 1] = request->serial;
	return move_all(fd, buffer, request->reply_bytes, true);
}

static void *answer_all(void *fd)
{
	char *buffer = malloc(LARGEST_REPLY);
	while (answer((long)fd, buffer))
		;
	close((long)fd);
	free(buffer);
	return NULL;
}

static void serve(bool threads)
{
	int listener = socket(address.ss_family, SOCK_STREAM, 0);
	setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int));
	if (bind(listener, (void *)&address, address_size) || listen(listener, 4096))
		err(1, "listen");
	if (threads)
		for (;;)
			start(answer_all, no_delay(accept(listener, NULL, NULL)));

	int set = epoll_create1(0);
	char *buffer = malloc(LARGEST_REPLY);
	struct epoll_event events[EVENTS];
	for (watch(set, listener, listener);;)
		for (int i = 0, count = epoll_wait(set, events, EVENTS, -1); i < count; i++) {
			int fd = events[i].data.u64;
			if (fd == listener) {
				fd = no_delay(accept(listener, NULL, NULL));
				watch(set, fd, fd);
			} else if (!answer(fd, buffer))
				close(fd);
		}
}

static int dial(void)
{
	int fd = no_delay(socket(address.ss_family, SOCK_STREAM, 0));
	if (connect(fd, (void *)&address, address_size))
		err(1, "connect");
	return fd;
}

/* True when it had to make a new connection. */
static bool ask(struct connection *c)
{
	bool fresh = !c->serial || (lifetime && c->serial % lifetime == 0);
	c->sent_at = now(CLOCK_MONOTONIC);
	if (fresh) {
		if (c->serial)
			close(c->fd);
		c->fd = dial();
	}
	struct request request = { .serial = ++c->serial, .reply_bytes = reply_bytes };
	if (!move_all(c->fd, &request, sizeof request, true))
		err(1, "write");
	return fresh;
}

static void hear(struct connection *c, char *buffer)
{
	if (!move_all(c->fd, buffer, reply_bytes, false))
		err(1, "read");
	if (((struct request *)buffer)->serial != c->serial || buffer[reply_bytes - 1] != (char)c->serial)
		errx(1, "wrong reply");
	if (measuring)
		samples[served++ % MOST_SAMPLES] = now(CLOCK_MONOTONIC) - c->sent_at;
	while (finished)
		pause();
}

static void *load_in_turn(void *count)
{
	struct connection *all = calloc((long)count, sizeof *all);
	char *buffer = malloc(reply_bytes);
	for (long i = 0;; i = (i + 1) % (long)count) {
		ask(&all[i]);
		hear(&all[i], buffer);
		if (gap)
			usleep(gap);
	}
	return NULL;
}

static void *load_at_once(void *count)
{
	struct connection *all = calloc((long)count, sizeof *all);
	char *buffer = malloc(reply_bytes);
	struct epoll_event events[EVENTS];
	int set = epoll_create1(0);
	for (long i = 0; i < (long)count; i++) {
		ask(&all[i]);
		watch(set, all[i].fd, i);
	}
	for (;;)
		for (int i = 0, ready = epoll_wait(set, events, EVENTS, -1); i < ready; i++) {
			struct connection *c = &all[events[i].data.u64];
			hear(c, buffer);
			if (ask(c))
				watch(set, c->fd, c - all);
		}
	return NULL;
}

static void *fetch_bulk(void *unused)
{
	char *buffer = malloc(BULK_REPLY);
	int fd = dial();
	for (struct request request = { .reply_bytes = BULK_REPLY }; !finished; request.serial++) {
		if (!move_all(fd, &request, sizeof request, true) || !move_all(fd, buffer, BULK_REPLY, false))
			err(1, "bulk");
		if (buffer[BULK_REPLY - 1] != (char)request.serial)
			errx(1, "wrong reply");
	}
	free(buffer);
	return unused;
}

static uint64_t both_ends_cpu(int fd)
{
	struct request request = { .reply_bytes = sizeof request, .wants_cpu = 1 };
	if (!move_all(fd, &request, sizeof request, true) || !move_all(fd, &request, sizeof request, false))
		err(1, "the server is gone");
	return request.cpu + now(CLOCK_PROCESS_CPUTIME_ID);
}

static int ascending(const void *a, const void *b)
{
	return (*(uint32_t *)a > *(uint32_t *)b) - (*(uint32_t *)a < *(uint32_t *)b);
}

static void load(const char *model, double warm_up, double seconds)
{
	int control = dial();
	samples = calloc(MOST_SAMPLES, sizeof *samples);
	if (!strcmp(model, "threads"))
		for (long i = 0; i < connections; i++)
			start(load_in_turn, 1);
	else
		start(strcmp(model, "epoll") ? load_in_turn : load_at_once, connections);
	if (!strcmp(model, "beside"))
		start(fetch_bulk, 0);
	usleep(warm_up * 1e6);

	uint64_t cpu = both_ends_cpu(control), began = now(CLOCK_MONOTONIC);
	measuring = true;
	usleep(seconds * 1e6);
	measuring = false;
	size_t count = served, kept = count < MOST_SAMPLES ? count : MOST_SAMPLES;
	double elapsed = (now(CLOCK_MONOTONIC) - began) / 1e9;
	cpu = both_ends_cpu(control) - cpu;
	finished = true;
	usleep(100000);
	if (!count)
		errx(1, "no request was answered");
	qsort(samples, kept, sizeof *samples, ascending);
	uint32_t p50 = samples[kept / 2], p99 = samples[kept * 99 / 100];
	printf("{\"rate\": %.1f, \"p50\": %.2f, \"p99\": %.2f, \"cpu\": %.2f}\n", count / elapsed, p50 / 1e3, p99 / 1e3,
	       cpu / 1e3 / count);
}

int main(int argc, char **argv)
{
	signal(SIGPIPE, SIG_IGN);
	if (argc != 4 && argc != 10)
		errx(2, "see the top of rpcbench.c for the usage");
	parse_address(argv[2]);
	if (argc == 4)
		serve(!strcmp(argv[3], "threads"));
	connections = atol(argv[4]), reply_bytes = atol(argv[5]), gap = atol(argv[6]), lifetime = atol(argv[7]);
	if (reply_bytes < (long)sizeof(struct request) || reply_bytes > LARGEST_REPLY)
		errx(2, "a reply has 64 bytes to 4 MiB");
	load(argv[3], atof(argv[8]), atof(argv[9]));
}
