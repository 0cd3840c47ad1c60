/*
 * peer PID PORT FAULT: commits one fault against the echo server that a test has started, checks what becomes of its
 * streams, and then that the server comes to rest while everything is still open. `peer KIND` lists a kind's faults.
 */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rstream/base/hidden.h"
#include "rstream/base/shared.h"
#include "rstream/peer/local.h"
#include "tests/scenarios/bad_peer/puppet.h"

enum { STRANGER = 54321, STRANGERS_CALLS = 40, FLOOD = 5000, CHANNELS = 12, SERVERS_MEMORY = 2 << 20 };

static struct puppet good, bad;
static pid_t server;
static uint16_t port;

/* However loaded the machine, a process that spins gets some time in a tenth of a second. */
static bool is_at_rest(void)
{
	struct timespec before, after;
	clockid_t clock;

	expect(clock_getcpuclockid(server, &clock) == 0 && clock_gettime(clock, &before) == 0);
	usleep(100 * 1000);
	expect(clock_gettime(clock, &after) == 0);
	return before.tv_sec == after.tv_sec && after.tv_nsec - before.tv_nsec < 200 * (long)MICROSECOND;
}

static void head_beyond_the_window(void)
{
	bad.shm.tx->head += PUPPET_WINDOW + 1;
}

static void head_going_back(void)
{
	bad.shm.tx->head = 1;
}

/* The writer looks at its credits only when it is about to need them. */
static void credit_for_unwritten_bytes(void)
{
	bad.shm.rx->tail = UINT32_MAX;
	puppet_write(&bad, PUPPET_WINDOW);
}

static void moving_the_servers_head(void)
{
	bad.shm.rx->head += 3;
	puppet_write(&bad, 1);
}

static void moving_the_servers_tail(void)
{
	bad.shm.tx->tail += 3;
	puppet_write(&bad, 1);
}

static void unknown_notice(void)
{
	puppet_notify(&bad, UPGRADED | (NOTICE_ALL + 1));
}

static void withdrawn_notice(void)
{
	puppet_notify(&bad, NOTICE_READY);
}

static void impossible_replay(void)
{
	bad.shm.tx->notice[SHM_NOTICE_FROM] = bad.shm.tx->notice[SHM_NOTICE_TO] = UINT32_MAX;
	puppet_notify(&bad, UPGRADED | NOTICE_REPLAYING);
}

static void scribbling(void)
{
	for (size_t i = 0; i < shm_size(PUPPET_WINDOW); i++)
		bad.memory[i] = random();
}

static void unknown_message_about_it(void)
{
	puppet_say((struct message){ .type = MESSAGE_TYPES, .to = bad.peer_handle }, -1);
}

static void short_message_about_it(void)
{
	struct message message = { .version = MESSAGE_VERSION, .type = MESSAGE_NOTICE, .to = bad.peer_handle };

	wire_send(channel.fd, &message, MESSAGE_SIZE - 1, -1);
}

static void unknown_message(void)
{
	puppet_say((struct message){ .type = MESSAGE_TYPES }, -1);
}

static void short_message(void)
{
	wire_send(channel.fd, &(struct message){ .version = MESSAGE_VERSION, .type = MESSAGE_NOTICE }, 9, -1);
}

static void other_version(void)
{
	wire_send(channel.fd, &(struct message){ .version = MESSAGE_VERSION + 1 }, MESSAGE_SIZE, -1);
}

static void second_mailbox(void)
{
	puppet_say((struct message){ .type = MESSAGE_MAILBOX }, shared_create("mailbox", channel.mailbox_size));
}

static void doorbell_out_of_range(void)
{
	puppet_say((struct message){ .type = MESSAGE_DOORBELL, .number = PEER_DOORBELLS },
		   socket(AF_UNIX, SOCK_STREAM, 0));
}

static void doorbell_that_is_a_connection(void)
{
	puppet_say((struct message){ .type = MESSAGE_DOORBELL }, good.anchor);
}

static void memory_that_can_shrink(void)
{
	expect(!puppet_offer(&bad, PUPPET_WINDOW, puppet_make_memory(&bad, shm_size(PUPPET_WINDOW), false)));
}

static void memory_too_small(void)
{
	expect(!puppet_offer(&bad, PUPPET_WINDOW, puppet_make_memory(&bad, SHM_HEADER_SIZE, true)));
}

static void no_memory(void)
{
	expect(!puppet_offer(&bad, PUPPET_WINDOW, -1));
}

static void odd_window(void)
{
	expect(!puppet_offer(&bad, PUPPET_WINDOW - 1, puppet_make_memory(&bad, shm_size(PUPPET_WINDOW - 1), true)));
}

static void flood_with_descriptors(void)
{
	int pipe_ends[2];

	expect(pipe(pipe_ends) == 0);
	for (int i = 0; i < FLOOD; i++)
		puppet_say((struct message){ .type = MESSAGE_ACCEPT + i % 3, .to = random(), .from = i },
			   pipe_ends[i % 2]);
}

static void repeated_answers(void)
{
	puppet_say((struct message){ .type = MESSAGE_ACCEPT, .to = bad.peer_handle, .from = 1 }, -1);
	puppet_say((struct message){ .type = MESSAGE_DECLINE, .to = bad.peer_handle, .reason = UINT16_MAX }, -1);
}

static void doorbells_that_nobody_has(void)
{
	bad.shm.rx->reader_doorbells = bad.shm.tx->writer_doorbells = UINT32_MAX;
}

static void closing_the_doorbells(void)
{
	/* The server sends its doorbell when it first sleeps, and takes an end that comes with a ring for the ring
	 * alone.
	 */
	await(channel.doorbells[0] > 0 && is_at_rest());
	for (int i = 0; i < PEER_DOORBELLS; i++)
		if (channel.doorbells[i] > 0)
			shutdown(channel.doorbells[i], SHUT_RDWR);
}

/* It has been told nothing, and given nothing. */
static bool was_turned_away(int call)
{
	struct message message;
	int fd;
	ssize_t length = wire_receive(call, &message, &fd);

	expect(fd < 0 && (length <= 0 || message.type == MESSAGE_UNPROVEN));
	return length == 0 || (length < 0 && errno == ECONNRESET);
}

static bool knock_honestly(struct puppet *puppet)
{
	puppet_call(puppet);
	puppet_make_set();
	puppet_show(puppet);
	return puppet_knock(puppet);
}

static void upgrade_on_new_channel(void)
{
	/* A knock that takes this machine a second is turned away too. */
	await(knock_honestly(&bad));
	puppet_upgrade(&bad);
}

/* The kernel notes the effective user at connect and listen. */
static void knock_in_crowd(uid_t user)
{
	int calls[STRANGERS_CALLS];
	uid_t ours = geteuid();

	puppet_connect(&bad);
	expect(seteuid(user) == 0);
	for (int i = 0; i < STRANGERS_CALLS; i++) {
		puppet_call(&bad);
		calls[i] = channel.fd;
		if (i % 8 == 1)
			puppet_seek(&bad, i % 16 == 1 ? MESSAGE_SEEK : MESSAGE_KNOCK, -1);
	}
	expect(seteuid(ours) == 0);
	upgrade_on_new_channel();
	for (int i = 0; i < STRANGERS_CALLS; i++)
		await(was_turned_away(calls[i]));
}

static void stranger_knocking(void)
{
	knock_in_crowd(STRANGER);
}

static void bystander_knocking(void)
{
	knock_in_crowd(geteuid());
}

static void stranger_listening(void)
{
	struct ucred who;
	int call;

	expect(seteuid(STRANGER) == 0);

	int door = local_listen(&bad.tuple, true);

	expect(seteuid(0) == 0);
	puppet_connect(&bad);
	await((call = local_accept(door, &who)) >= 0);
	await(was_turned_away(call));
	puppet_upgrade(&bad);
}

/* In a child, as the server does not knock twice at one process. */
static void bystander_listening(void)
{
	struct ucred who;
	int status, ready[2];

	expect(pipe(ready) == 0);
	if (!fork()) {
		int door = local_listen(&bad.tuple, true);

		close(ready[1]);
		channel = (struct puppet_channel){ .fd = -1 };
		await((channel.fd = local_accept(door, &who)) >= 0);
		await(channel.set > 0);
		puppet_show(&good);
		puppet_seek(&bad, MESSAGE_SEEK, -1);
		await(channel.ended);
		_exit(channel.heard != 1 || channel.descriptors != 1);
	}
	close(ready[1]);
	expect(read(ready[0], &status, 1) == 0);
	puppet_connect(&bad);
	expect(wait(&status) > 0 && status == 0);
	puppet_upgrade(&bad);
}

static void expect_refusal(void (*commit)(void))
{
	puppet_connect(&bad);
	puppet_call(&bad);
	puppet_make_set();
	commit();
	expect(!puppet_knock(&bad) && !channel.descriptors);
	upgrade_on_new_channel();
}

static void proof_of_another_socket(void)
{
	puppet_show(&good);
}

static void proof_in_the_servers_name(void)
{
	expect(wire_show(channel.set, bad.anchor, channel.token | UINT64_C(1) << 63));
}

static void proof_that_is_only_text(void)
{
	channel.set = memfd_create("text", 0);
	dprintf(channel.set, "tfd: 3 events: 18 data: %" PRIx64 "  pos:0 ino:%" PRIx64 " sdev:8\n", channel.token,
		anchor_inode(bad.anchor));
}

/* What somebody could do who had been shown the socket on a channel of his own. */
static void proof_from_another_channel(void)
{
	struct puppet_channel other = channel;

	puppet_show(&bad);
	puppet_call(&bad);
	channel.set = other.set;
	channel.token = other.token;
}

static void proof_from_a_dead_channel_of_the_same_name(void)
{
	struct sockaddr_un own, door;
	socklen_t own_length = sizeof own, door_length = sizeof door;

	puppet_show(&bad);
	expect(!getsockname(channel.fd, &own, &own_length) && !getpeername(channel.fd, &door, &door_length));
	close(channel.fd);
	channel.fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0);
	expect(!bind(channel.fd, &own, own_length));
	await(!connect(channel.fd, &door, door_length));
}

static void offer_without_proof(void)
{
	bad.is_unproven = true;
	expect(!puppet_offer(&bad, PUPPET_WINDOW, puppet_make_memory(&bad, shm_size(PUPPET_WINDOW), true)));
}

/* The channel has been unused for too long when the server goes on, so it ends as the offer is read. */
static void offer_to_a_stopped_server(void)
{
	struct message offer = { .type = MESSAGE_OFFER, .number = PUPPET_WINDOW, .from = 1 };

	puppet_connect(&bad);
	await(knock_honestly(&bad));
	wire_name(&offer, bad.anchor);
	offer.transport = channel.last[MESSAGE_SEEK].transports[0];
	/* Between two of its attempts, so that the search is still on afterwards. */
	usleep(300 * 1000);
	puppet_echo_on_anchor(&bad);
	expect(kill(server, SIGSTOP) == 0);
	usleep(2100 * 1000);
	puppet_say(offer, puppet_make_memory(&bad, shm_size(PUPPET_WINDOW), true));
	expect(kill(server, SIGCONT) == 0);
	await(channel.ended || channel.last[MESSAGE_ACCEPT].to);
	for (int i = 0; i < 100; i++)
		puppet_listen();
	expect(!channel.ended || !channel.last[MESSAGE_ACCEPT].to);
}

/* Its last close waits for a reader that never comes, for longer than any wait of this program. */
static int lingering_socket(void)
{
	static char bytes[1 << 16];
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	int listener = socket(AF_INET, SOCK_STREAM, 0), fd = socket(AF_INET, SOCK_STREAM, 0);

	setsockopt(listener, SOL_SOCKET, SO_RCVBUF, &(int){ 1 }, sizeof(int));
	setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){ 1 }, sizeof(int));
	expect(!bind(listener, &address, sizeof address) && !listen(listener, 1));
	expect(!getsockname(listener, &address, &(socklen_t){ sizeof address }));
	expect(!connect(fd, &address, sizeof address));
	while (send(fd, bytes, sizeof bytes, MSG_DONTWAIT) > 0)
		continue;
	anchor_set_linger(fd, (struct linger){ .l_onoff = 1, .l_linger = 600 });
	return fd;
}

static void send_away(int socket, struct message message, int fd)
{
	message.version = MESSAGE_VERSION;
	expect(wire_send(socket, &message, sizeof message, fd));
	close(fd);
}

/* Nobody can change the option of a socket that is under way in another. */
static int wrapped(int fd)
{
	int pair[2];

	expect(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
	send_away(pair[0], (struct message){ 0 }, fd);
	return pair[1];
}

static void lingering_socket_in_a_message(void)
{
	send_away(channel.fd, (struct message){ .type = MESSAGE_NOTICE }, lingering_socket());
}

static void lingering_socket_in_a_socket(void)
{
	send_away(channel.fd, (struct message){ .type = MESSAGE_NOTICE }, wrapped(lingering_socket()));
}

static void lingering_socket_in_a_doorbell(void)
{
	send_away(channel.fd, (struct message){ .type = MESSAGE_DOORBELL }, wrapped(lingering_socket()));
	close(channel.fd);
}

static void lingering_socket_behind_the_last_word(void)
{
	unknown_message();
	send_away(channel.fd, (struct message){ .type = MESSAGE_NOTICE }, wrapped(lingering_socket()));
}

static void lingering_socket_as_a_second_descriptor(void)
{
	struct {
		struct cmsghdr header;
		int fds[2];
	} control = { { CMSG_LEN(sizeof control.fds), SOL_SOCKET, SCM_RIGHTS }, { good.anchor, lingering_socket() } };
	struct iovec part = { &control, 1 };
	struct msghdr header = {
		.msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control
	};

	expect(sendmsg(channel.fd, &header, 0) == 1);
	close(control.fds[1]);
}

/* The server is stopped meanwhile, so that its reference is the last. */
static void commit_unheard(void (*commit)(void))
{
	expect(kill(server, SIGSTOP) == 0);
	await(is_at_rest());
	commit();
	expect(kill(server, SIGCONT) == 0);
	await(is_at_rest());
}

static void expect_no_hold_up(void (*commit)(void))
{
	commit_unheard(commit);
	puppet_connect(&bad);
	upgrade_on_new_channel();
}

static void more_lingering_sockets_than_threads(void)
{
	for (int i = 0; i < 80; i++)
		lingering_socket_in_a_socket();
}

static void expect_hang_up(void (*commit)(void))
{
	commit_unheard(commit);
	await(channel.ended);
	puppet_echo_on_anchor(&good);
}

static int pooled_memory(void)
{
	int fd = shared_create("spare", shm_size(PUPPET_WINDOW)), copy = dup(fd);

	hidden_close(&fd);
	return copy;
}

static unsigned count_pooled_links(void)
{
	char path[32], line[512];
	unsigned count = 0;

	snprintf(path, sizeof path, "/proc/%d/maps", server);

	FILE *maps = fopen(path, "r");

	expect(maps);
	while (fgets(line, sizeof line, maps))
		count += strstr(line, "memfd:spare") && strstr(line, " 00000000 ");
	fclose(maps);
	return count;
}

/* Each channel has a stream, so that it lasts, and brings as many pooled links as FABSOCK_MEMORY has room for. */
static void many_channels_with_many_pooled_links(void)
{
	static struct puppet others[CHANNELS];
	unsigned admitted = 0, room = SERVERS_MEMORY / shm_size(PUPPET_WINDOW);

	for (struct puppet *other = others; other < others + CHANNELS; other++) {
		puppet_bind(other, port);
		puppet_connect(other);
		if (!knock_honestly(other))
			continue;
		admitted++;
		for (unsigned i = 0; i < room; i++)
			send_away(channel.fd,
				  (struct message){ .type = MESSAGE_POOLED, .number = i, .from = PUPPET_WINDOW },
				  pooled_memory());
		puppet_upgrade(other);
	}
	expect(admitted > 1 && admitted <= 8);
	expect(count_pooled_links() == room);
}

static void expect_nothing_more(void (*commit)(void))
{
	commit();
}

static void upgrade_and(void (*commit)(void))
{
	puppet_connect(&bad);
	puppet_upgrade(&bad);
	commit();
}

static bool is_reset(struct puppet *puppet)
{
	puppet_ring(puppet);
	return anchor_poll(puppet->anchor) & POLLERR;
}

static void expect_reset(void (*commit)(void))
{
	int error = 0;

	upgrade_and(commit);
	await(is_reset(&bad));
	getsockopt(bad.anchor, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){ sizeof error });
	expect(error == ECONNRESET);
	puppet_echo_on_link(&good);
}

/* With no bytes in doubt, the streams of a channel that has ended go on over their anchors. */
static void expect_end_of_channel(void (*commit)(void))
{
	upgrade_and(commit);
	await(channel.ended);
	puppet_echo_on_anchor(&bad);
	puppet_echo_on_anchor(&good);
}

static void expect_decline(void (*commit)(void))
{
	puppet_connect(&bad);
	commit();
	puppet_echo_on_anchor(&bad);
	puppet_echo_on_link(&good);
}

static void expect_no_harm(void (*commit)(void))
{
	upgrade_and(commit);
	puppet_echo_on_link(&bad);
	puppet_echo_on_link(&good);
}

static void expect_upgrade(void (*commit)(void))
{
	commit();
	puppet_echo_on_link(&bad);
}

/* clang-format off */
#define FAULT(kind, name) { #kind, #name, expect_##kind, name }
/* clang-format on */

static const struct fault {
	const char *kind, *name;
	void (*run)(void (*commit)(void));
	void (*commit)(void);
} faults[] = {
	FAULT(reset, head_beyond_the_window),
	FAULT(reset, head_going_back),
	FAULT(reset, credit_for_unwritten_bytes),
	FAULT(reset, moving_the_servers_head),
	FAULT(reset, moving_the_servers_tail),
	FAULT(reset, unknown_notice),
	FAULT(reset, withdrawn_notice),
	FAULT(reset, impossible_replay),
	FAULT(reset, scribbling),
	FAULT(reset, unknown_message_about_it),
	FAULT(reset, short_message_about_it),
	FAULT(end_of_channel, unknown_message),
	FAULT(end_of_channel, short_message),
	FAULT(end_of_channel, other_version),
	FAULT(end_of_channel, second_mailbox),
	FAULT(end_of_channel, doorbell_out_of_range),
	FAULT(end_of_channel, doorbell_that_is_a_connection),
	FAULT(decline, memory_that_can_shrink),
	FAULT(decline, memory_too_small),
	FAULT(decline, no_memory),
	FAULT(decline, odd_window),
	FAULT(no_harm, flood_with_descriptors),
	FAULT(no_harm, repeated_answers),
	FAULT(no_harm, doorbells_that_nobody_has),
	FAULT(decline, offer_without_proof),
	FAULT(refusal, proof_of_another_socket),
	FAULT(refusal, proof_in_the_servers_name),
	FAULT(refusal, proof_that_is_only_text),
	FAULT(refusal, proof_from_another_channel),
	FAULT(refusal, proof_from_a_dead_channel_of_the_same_name),
	FAULT(no_hold_up, lingering_socket_in_a_message),
	FAULT(no_hold_up, lingering_socket_in_a_socket),
	FAULT(no_hold_up, lingering_socket_in_a_doorbell),
	FAULT(no_hold_up, lingering_socket_behind_the_last_word),
	FAULT(no_hold_up, lingering_socket_as_a_second_descriptor),
	{ "no_hold_up", "more_lingering_sockets_than_threads", expect_hang_up, more_lingering_sockets_than_threads },
	{ "limits", "many_channels_with_many_pooled_links", expect_nothing_more, many_channels_with_many_pooled_links },
	{ "stopped", "offer_to_a_stopped_server", expect_nothing_more, offer_to_a_stopped_server },
	{ "bystanders", "bystander_knocking", expect_upgrade, bystander_knocking },
	{ "bystanders", "bystander_listening", expect_upgrade, bystander_listening },
	FAULT(upgrade, stranger_knocking),
	FAULT(upgrade, stranger_listening),
	{ "doorbells", "closing_the_doorbells", expect_end_of_channel, closing_the_doorbells },
};

static void run(const struct fault *fault)
{
	puppet_bind(&good, port);
	puppet_bind(&bad, port);
	puppet_connect_and_open_channel(&good);
	puppet_upgrade(&good);
	fault->run(fault->commit);
	await(is_at_rest());
}

int main(int argc, char **argv)
{
	for (const struct fault *fault = faults; fault < faults + ARRAY_LENGTH(faults); fault++) {
		if (argc == 2 && strcmp(argv[1], fault->kind) == 0)
			puts(fault->name);
		if (argc == 4 && strcmp(argv[3], fault->name) == 0) {
			port = strtoul(argv[2], NULL, 10);
			server = strtol(argv[1], NULL, 10);
			run(fault);
			return 0;
		}
	}
	expect(argc == 2);
	return 0;
}
