/*
 * An ordinary TCP program, for the tests and the benchmark between two hosts.
 *
 *   traffic listen|connect ADDRESS PORT ACTION
 *
 *   send BYTES [FILE]  sends that much, and goes on until FILE exists; prints the length and a checksum
 *   receive            prints the same of what it reads
 *   ping SECONDS       prints the microseconds of a 64-byte round trip
 *   echo               answers ping, and prints its longest wait in milliseconds
 */
#include <err.h>
#include <inttypes.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/base/common.h"

enum { BLOCK = 1 << 17, PING = 64, PINGS_AT_ONCE = 64 };

#define WARM_UP (SECOND / 4)

/* Fletcher's two sums, which change when words are lost, doubled or swapped. */
struct checksum {
	uint64_t length, sum, weighted;
};

static uint64_t block[BLOCK / sizeof(uint64_t)];

static void add_block(struct checksum *checksum, size_t length)
{
	uint64_t sum = checksum->sum, weighted = checksum->weighted;

	memset((char *)block + length, 0, BLOCK - length);
	for (size_t i = 0; i < (length + 7) / 8; i++)
		weighted += sum += block[i];
	*checksum = (struct checksum){ checksum->length + length, sum, weighted };
}

static void print_checksum(const struct checksum *checksum)
{
	printf("%" PRIu64 " %016" PRIx64 "%016" PRIx64 "\n", checksum->length, checksum->sum, checksum->weighted);
}

static void write_block(int fd, size_t length)
{
	for (ssize_t done = 0, step; done < (ssize_t)length; done += step)
		if ((step = write(fd, (char *)block + done, length - done)) < 0)
			err(1, "write");
}

/* Reads less only at the end of the stream. */
static size_t read_block(int fd, size_t length)
{
	size_t done = 0;

	for (ssize_t step = 1; done < length && step; done += step)
		if ((step = read(fd, (char *)block + done, length - done)) < 0)
			err(1, "read");
	return done;
}

static void send_all(int fd, uint64_t length, const char *gate)
{
	struct checksum checksum = { 0 };

	while (checksum.length < length || (gate && access(gate, F_OK))) {
		for (uint64_t i = 0, word = checksum.length / 8; i < ARRAY_LENGTH(block); i++, word++)
			block[i] = (word * UINT64_C(0x9e3779b97f4a7c15)) ^ word >> 3;
		add_block(&checksum, BLOCK);
		write_block(fd, BLOCK);
		/* While it only waits for the file, it leaves the processor to others. */
		if (checksum.length > length)
			usleep(1000);
	}
	print_checksum(&checksum);
}

static void receive_all(int fd)
{
	struct checksum checksum = { 0 };

	for (size_t length; (length = read_block(fd, BLOCK));)
		add_block(&checksum, length);
	print_checksum(&checksum);
}

static void echo(int fd)
{
	uint64_t longest = 0;

	for (uint64_t last = clock_now(); read_block(fd, PING);) {
		write_block(fd, PING);

		uint64_t now = clock_now();

		longest = most(longest, now - last);
		last = now;
	}
	printf("%" PRIu64 "\n", longest / MILLISECOND);
}

static double ping_for(int fd, uint64_t time)
{
	uint64_t start = clock_now(), count = 0;

	for (; count % PINGS_AT_ONCE || clock_now() - start < time; count++) {
		write_block(fd, PING);
		if (read_block(fd, PING) != PING)
			errx(1, "the echo ended");
	}
	return (double)(clock_now() - start) / MICROSECOND / most(count, 1);
}

static int open_stream(bool listener, const char *host, const char *port)
{
	struct addrinfo hints = { .ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST }, *name;

	if (getaddrinfo(host, port, &hints, &name))
		errx(2, "no such address: %s port %s", host, port);

	int fd = socket(name->ai_family, SOCK_STREAM, 0), on = 1;

	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
	if (listener ? bind(fd, name->ai_addr, name->ai_addrlen) || listen(fd, 1) || (fd = accept(fd, NULL, NULL)) < 0
		     : connect(fd, name->ai_addr, name->ai_addrlen))
		err(1, "%s port %s", host, port);
	freeaddrinfo(name);
	return fd;
}

int main(int argc, char **argv)
{
	if (argc < 5)
		errx(2, "usage: traffic listen|connect ADDRESS PORT send BYTES [FILE]|receive|ping SECONDS|echo");

	int fd = open_stream(strcmp(argv[1], "listen") == 0, argv[2], argv[3]);

	if (strcmp(argv[4], "send") == 0 && argc > 5) {
		send_all(fd, strtoull(argv[5], NULL, 10), argv[6]);
	} else if (strcmp(argv[4], "receive") == 0) {
		receive_all(fd);
	} else if (strcmp(argv[4], "ping") == 0 && argc > 5) {
		ping_for(fd, WARM_UP);
		printf("%.2f\n", ping_for(fd, strtod(argv[5], NULL) * SECOND));
	} else if (strcmp(argv[4], "echo") == 0) {
		echo(fd);
	} else {
		errx(2, "no such action: %s", argv[4]);
	}
	return close(fd) != 0;
}
