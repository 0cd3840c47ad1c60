#include "rstream/peer/listing.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"

/* The kernel ends a read between two lines when the buffer is larger than a page. */
enum { BUFFER_SIZE = 128 << 10, REST_FACTOR = 4 };

int listing_open(unsigned family)
{
	const char *path = family == LISTING_IPV4 ? "/proc/thread-self/net/tcp" : "/proc/thread-self/net/tcp6";

	return HIDDEN(sys(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC));
}

bool listing_is_rested(const struct listing *listing)
{
	return clock_now() >= listing->rested_at;
}

/* The kernel prints each word of an address as a number in the host's order. */
static bool parse_address(const char *text, struct in6_addr *address)
{
	uint32_t *words = address->s6_addr32;
	int count = sscanf(text, "%8x%8x%8x%8x", &words[0], &words[1], &words[2], &words[3]);

	if (count == 1)
		*address = tuple_map(words[0]);
	return count == 1 || count == 4;
}

/* Only the start of a line has a colon before a blank, so the rest of one never passes for a whole one. */
static bool parse_line(const char *line, struct listed_socket *found)
{
	char local[33], peer[33];

	*found = (struct listed_socket){ 0 };
	return sscanf(line, "%*u:%*[ ]%32[0-9A-F]:%hx %32[0-9A-F]:%hx %x %*s %*s %*s %u %*s %" SCNu64, local,
		      &found->tuple.local_port, peer, &found->tuple.peer_port, &found->state, &found->uid,
		      &found->inode) == 7 &&
	       parse_address(local, &found->tuple.local) && parse_address(peer, &found->tuple.peer);
}

static void add_lines(struct listing *listing, char *text, size_t length)
{
	for (char *line = text, *end; (end = memchr(line, '\n', text + length - line)); line = end + 1) {
		*end = '\0';
		if (pages_reserve(&listing->sockets, &listing->size, (listing->count + 1) * sizeof *listing->sockets))
			listing->count += parse_line(line, &listing->sockets[listing->count]);
	}
}

void listing_read(struct listing *listing, int fd)
{
	char *buffer = pages_get(BUFFER_SIZE);

	listing->count = 0;
	listing->read_at = clock_now();
	if (!buffer)
		return;
	for (long offset = 0, length; (length = sys(pread64, fd, buffer, BUFFER_SIZE, offset)) > 0; offset += length)
		add_lines(listing, buffer, length);
	pages_put(buffer, BUFFER_SIZE);

	uint64_t now = clock_now();

	listing->rested_at = now + REST_FACTOR * (now - listing->read_at);
}

const struct listed_socket *listing_find(const struct listing *listing, const struct tuple *tuple)
{
	for (size_t i = 0; i < listing->count; i++)
		if (tuple_equals(&listing->sockets[i].tuple, tuple))
			return &listing->sockets[i];
	return NULL;
}

void listing_free(struct listing *listing)
{
	pages_put(listing->sockets, listing->size);
	*listing = (struct listing){ 0 };
}
