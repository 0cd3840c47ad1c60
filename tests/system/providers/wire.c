/* Takes the place of libc's sendmmsg, through which fabsock_rxd sends, one packet in each part of a message. */
#include "tests/system/providers/rig.h"

#include <sys/syscall.h>

enum { RECORD_LIMIT = 256, LOSS = 5, DUPLICATION = 3, REORDERING = 5 }; /* the last three in percent */

struct datagram {
	int fd;
	struct sockaddr_storage to;
	socklen_t to_length;
	size_t length;
	uint8_t bytes[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static enum wire_mode mode;
static unsigned seed, dropped, record_count;
static size_t largest;
static struct datagram *late, *record[RECORD_LIMIT];

void wire_set(enum wire_mode new_mode)
{
	pthread_mutex_lock(&lock);
	mode = new_mode;
	dropped = 0;
	largest = 0;
	free(late);
	late = NULL;
	while (record_count)
		free(record[--record_count]);
	pthread_mutex_unlock(&lock);
}

/* A first failure may only be the news of an earlier packet's. */
static void put(const struct datagram *datagram)
{
	for (int tries = 0; tries < 2; tries++)
		if (sendto(datagram->fd, datagram->bytes, datagram->length, 0, (const struct sockaddr *)&datagram->to,
			   datagram->to_length) >= 0)
			return;
}

unsigned wire_replay(void)
{
	int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	for (unsigned i = 0; i < record_count; i++) {
		record[i]->fd = fd;
		put(record[i]);
	}
	close(fd);
	return record_count;
}

unsigned wire_dropped(void)
{
	return dropped;
}

size_t wire_largest_packet(void)
{
	return largest;
}

/* Returns the datagram if it is to be freed. */
static struct datagram *disturb(struct datagram *datagram)
{
	unsigned roll = rand_r(&seed) % 100;

	if (roll < LOSS || mode == WIRE_CUT) {
		dropped++;
		return datagram;
	}
	if (roll < LOSS + REORDERING && !late) {
		late = datagram;
		return NULL;
	}
	put(datagram);
	if (roll >= 100 - DUPLICATION)
		put(datagram);
	if (late && late->fd == datagram->fd && roll % 4 == 0) {
		put(late);
		free(late);
		late = NULL;
	}
	return datagram;
}

static void take(int fd, const struct msghdr *message, const struct iovec *packet)
{
	struct datagram *datagram = malloc(sizeof(*datagram) + packet->iov_len);

	if (!datagram)
		return;
	*datagram = (struct datagram){ .fd = fd, .to_length = message->msg_namelen, .length = packet->iov_len };
	memcpy(&datagram->to, message->msg_name, message->msg_namelen);
	memcpy(datagram->bytes, packet->iov_base, packet->iov_len);
	if (datagram->length > largest)
		largest = datagram->length;
	if (mode != WIRE_RECORDING) {
		free(disturb(datagram));
		return;
	}
	put(datagram);
	if (record_count < RECORD_LIMIT)
		record[record_count++] = datagram;
	else
		free(datagram);
}

__attribute__((visibility("default"))) int sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags)
{
	bool clean;

	pthread_mutex_lock(&lock);
	clean = mode == WIRE_CLEAN;
	for (unsigned i = 0; i < count && !clean; i++)
		for (size_t part = 0; part < messages[i].msg_hdr.msg_iovlen; part++)
			take(fd, &messages[i].msg_hdr, &messages[i].msg_hdr.msg_iov[part]);
	pthread_mutex_unlock(&lock);
	return clean ? (int)syscall(SYS_sendmmsg, fd, messages, count, flags) : (int)count;
}
