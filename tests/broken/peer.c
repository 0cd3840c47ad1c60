/*
 * peer PID PORT FAULT: commits one fault against the echo server that a test has started, checks what becomes of its
 * streams, and then that the server comes to rest while everything is still open. `peer KIND` lists a kind's faults.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "rstream/base/shared.h"
#include "rstream/peer/local.h"
#include "tests/broken/puppet.h"

enum { STRANGER = 54321, STRANGERS_CALLS = 40, FLOOD = 5000 };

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

static bool was_turned_away(int fd)
{
	char byte;
	ssize_t length = recv(fd, &byte, 1, MSG_DONTWAIT);

	expect(length <= 0);
	return length == 0 || errno == ECONNRESET;
}

/* The kernel notes the effective user at connect and listen. */
static void stranger_knocking(void)
{
	struct message seek = { .version = MESSAGE_VERSION, .type = MESSAGE_SEEK, .number = true };
	int calls[STRANGERS_CALLS];
	struct ucred who;

	puppet_connect(&bad);
	wire_name(&seek, bad.anchor);
	expect(seteuid(STRANGER) == 0);
	for (int i = 0; i < STRANGERS_CALLS; i++) {
		await((calls[i] = local_knock(&bad.tuple, true, &who)) >= 0);
		if (i % 2)
			wire_send(calls[i], &seek, sizeof seek, -1);
	}
	expect(seteuid(0) == 0);

	/* With the stranger's calls still open, the socket's owner opens a new channel. */
	close(channel.fd);
	channel = (struct puppet_channel){ .fd = -1, .mailbox_size = channel.mailbox_size };
	await((channel.fd = local_knock(&bad.tuple, true, &who)) >= 0);

	int mailbox = shared_create("mailbox", channel.mailbox_size);

	channel.mailbox = shared_map(mailbox, channel.mailbox_size);
	puppet_say((struct message){ .type = MESSAGE_MAILBOX }, mailbox);
	puppet_say(seek, -1);
	puppet_upgrade(&bad);
	for (int i = 0; i < STRANGERS_CALLS; i++)
		await(was_turned_away(calls[i]));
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
