#include "tests/scenarios/bad_peer/puppet.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "rstream/base/shared.h"
#include "rstream/peer/local.h"

static const char text[] = "an echo";

struct puppet_channel channel = { .fd = -1 };

static void *map(int fd, size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	expect(memory != MAP_FAILED);
	return memory;
}

void puppet_listen(void)
{
	struct message message;
	struct stat file;
	int fd;
	ssize_t length = wire_receive(channel.fd, &message, &fd);

	if (length <= 0) {
		channel.ended |= channel.fd >= 0 && (length == 0 || errno != EAGAIN);
		usleep(1000);
		return;
	}
	expect(length == sizeof message && message.type < MESSAGE_TYPES);
	channel.last[message.type] = message;
	channel.heard += message.type != MESSAGE_UNPROVEN;
	channel.descriptors += fd >= 0;
	if (message.type == MESSAGE_KNOCK) {
		channel.last[MESSAGE_SEEK] = message;
		channel.set = fd;
		channel.token = message.to | UINT64_C(1) << 63;
	} else if (message.type == MESSAGE_MAILBOX) {
		expect(fstat(fd, &file) == 0);
		channel.mailbox = map(fd, channel.mailbox_size = file.st_size);
	} else if (message.type == MESSAGE_DOORBELL) {
		expect(message.number < PEER_DOORBELLS);
		channel.doorbells[message.number] = fd;
	}
}

void puppet_say(struct message message, int fd)
{
	message.version = MESSAGE_VERSION;
	await(wire_send(channel.fd, &message, sizeof message, fd) || errno != EAGAIN);
}

static struct sockaddr_in loopback(uint16_t port)
{
	return (struct sockaddr_in){ .sin_family = AF_INET,
				     .sin_port = htons(port),
				     .sin_addr = { htonl(INADDR_LOOPBACK) } };
}

void puppet_bind(struct puppet *puppet, uint16_t server_port)
{
	struct sockaddr_in address = loopback(0);
	struct in6_addr host = { .s6_addr32 = { 0, 0, htonl(0xffff), address.sin_addr.s_addr } };

	puppet->anchor = socket(AF_INET, SOCK_STREAM, 0);
	expect(bind(puppet->anchor, &address, sizeof address) == 0);
	expect(getsockname(puppet->anchor, &address, &(socklen_t){ sizeof address }) == 0);
	puppet->tuple = (struct tuple){ host, host, ntohs(address.sin_port), server_port, 0 };
}

void puppet_connect(struct puppet *puppet)
{
	struct sockaddr_in address = loopback(puppet->tuple.peer_port);

	expect(connect(puppet->anchor, &address, sizeof address) == 0);
}

/* The server knocks, and so brings the mailbox. */
void puppet_connect_and_open_channel(struct puppet *puppet)
{
	int door = local_listen(&puppet->tuple, true);
	struct ucred who;

	puppet_connect(puppet);
	await((channel.fd = local_accept(door, &who)) >= 0);
	close(door);
	await(channel.set > 0);
	puppet_show(puppet);
	puppet_seek(puppet, MESSAGE_SEEK, -1);
	await(channel.mailbox);
}

void puppet_show(struct puppet *puppet)
{
	expect(wire_show(channel.set, puppet->anchor, channel.token) || errno == EEXIST);
}

void puppet_seek(struct puppet *puppet, enum message_type type, int fd)
{
	struct message seek = { .version = MESSAGE_VERSION, .type = type, .to = channel.token, .from = true };

	wire_name(&seek, puppet->anchor);
	seek.flags = SEEK_SHOWS;
	wire_send(channel.fd, &seek, sizeof seek, fd);
}

void puppet_call(struct puppet *puppet)
{
	struct ucred who;

	channel = (struct puppet_channel){ .fd = -1, .mailbox_size = channel.mailbox_size };
	await((channel.fd = local_knock(&puppet->tuple, true, &who)) >= 0);
}

void puppet_make_set(void)
{
	uint32_t name;

	expect(local_channel_name(channel.fd, true, &name));
	channel.token = (uint64_t)name << 32 | (uint32_t)anchor_inode(channel.fd);
	channel.set = epoll_create1(0);
	expect(wire_show(channel.set, channel.fd, channel.token));
}

bool puppet_knock(struct puppet *puppet)
{
	puppet_seek(puppet, MESSAGE_KNOCK, channel.set);
	await(channel.heard || channel.ended);
	if (!channel.heard)
		return false;

	int mailbox = shared_create("mailbox", channel.mailbox_size);

	channel.mailbox = map(mailbox, channel.mailbox_size);
	puppet_say((struct message){ .type = MESSAGE_MAILBOX }, mailbox);
	return true;
}

int puppet_make_memory(struct puppet *puppet, size_t size, bool sealed)
{
	int fd = memfd_create("puppet", MFD_ALLOW_SEALING);

	expect(ftruncate(fd, size) == 0);
	expect(!sealed || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0);
	puppet->memory = map(fd, size);
	shm_open_link(&puppet->shm, puppet->memory, PUPPET_WINDOW, 0);
	return fd;
}

bool puppet_offer(struct puppet *puppet, uint32_t window, int memory_fd)
{
	uint64_t handle = puppet->tuple.local_port;
	struct message offer = { .type = MESSAGE_OFFER, .number = window, .from = handle };

	await(channel.last[MESSAGE_SEEK].peer_port == puppet->tuple.local_port);
	wire_name(&offer, puppet->anchor);
	offer.transport = channel.last[MESSAGE_SEEK].transports[0];
	offer.flags = SEEK_SHOWS;
	if (!puppet->is_unproven)
		puppet_show(puppet);
	puppet_say(offer, memory_fd);
	await(channel.last[MESSAGE_ACCEPT].to == handle || channel.last[MESSAGE_DECLINE].to == handle);
	puppet->peer_handle = channel.last[MESSAGE_ACCEPT].from;
	return channel.last[MESSAGE_ACCEPT].to == handle;
}

void puppet_notify(struct puppet *puppet, uint64_t flags)
{
	puppet->shm.tx->notice[SHM_NOTICE_FLAGS] = flags;
	puppet_say((struct message){ .type = MESSAGE_NOTICE, .to = puppet->peer_handle }, -1);
}

/* A server that sleeps in the kernel on the anchor is not ready until bytes have woken it. */
static bool is_ready(struct puppet *puppet)
{
	puppet_echo_on_anchor(puppet);
	puppet->shm.tx->notice[SHM_NOTICE_START] += sizeof text;
	return puppet->shm.rx->notice[SHM_NOTICE_FLAGS] & NOTICE_READY;
}

void puppet_upgrade(struct puppet *puppet)
{
	expect(puppet_offer(puppet, PUPPET_WINDOW, puppet_make_memory(puppet, shm_size(PUPPET_WINDOW), true)));
	puppet_notify(puppet, 0);
	await(is_ready(puppet));
	puppet_notify(puppet, UPGRADED);
	await(puppet->shm.rx->notice[SHM_NOTICE_FLAGS] & NOTICE_STARTED);
	puppet_echo_on_link(puppet);
}

/* Marking the whole mailbox needs no knowledge of its layout. */
void puppet_ring(struct puppet *puppet)
{
	puppet->shm.rx->ticket = 0;
	syscall(SYS_futex, &puppet->shm.rx->ticket, FUTEX_WAKE, INT32_MAX);
	memset(channel.mailbox, 0xff, channel.mailbox_size);
	for (int i = 0; i < PEER_DOORBELLS; i++)
		if (channel.doorbells[i] > 0)
			send(channel.doorbells[i], "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void puppet_write(struct puppet *puppet, size_t length)
{
	struct link *link = &puppet->shm.link;

	for (size_t i = 0; i < length; i++)
		link->tx_ring[(link->written + i) % PUPPET_WINDOW] = text[i % sizeof text];
	expect(link->ops->publish(link, length));
}

static bool has_echoed(struct puppet *puppet)
{
	puppet_ring(puppet);
	puppet->shm.link.ops->refresh_rx(&puppet->shm.link);
	return link_unread(&puppet->shm.link) == sizeof text;
}

void puppet_echo_on_link(struct puppet *puppet)
{
	struct link *link = &puppet->shm.link;

	puppet_write(puppet, sizeof text);
	await(has_echoed(puppet));
	expect(memcmp(link->rx_ring + link->consumed - link->rx_origin, text, sizeof text) == 0);
	expect(link->ops->release(link, sizeof text));
}

void puppet_echo_on_anchor(struct puppet *puppet)
{
	char echo[sizeof text];

	expect(send(puppet->anchor, text, sizeof text, MSG_NOSIGNAL) == sizeof text);
	await(recv(puppet->anchor, echo, sizeof echo, MSG_DONTWAIT) == sizeof echo);
	expect(memcmp(echo, text, sizeof text) == 0);
}
