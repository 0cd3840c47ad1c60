/*
 * The real engine, with one stream on a loopback connection and its loop on this thread, against a peer that the input
 * scripts: control messages, stores into the shared memory, and bytes on the anchor. Nothing may crash, hang or leak.
 */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "rstream/base/anchor.h"
#include "rstream/base/clock.h"
#include "rstream/base/guard.h"
#include "rstream/base/hidden.h"
#include "rstream/base/shared.h"
#include "rstream/link/shm/shm.h"
#include "rstream/link/transport.h"
#include "rstream/peer/fdinfo.h"
#include "rstream/peer/local.h"
#include "rstream/peer/peer.h"
#include "rstream/stream/ready.h"
#include "rstream/stream/service_list.h"
#include "rstream/stream/transfer.h"
#include "rstream/upgrade/upgrade.h"
#include "rstream/wait/service.h"
#include "tests/fuzz/fuzz.h"
#include "tests/scenarios/bad_peer/wire.h"

enum step { STEP_MESSAGE, STEP_STORE, STEP_READ, STEP_WRITE, STEP_PEER_WRITE, STEP_PEER_END, STEP_OWN_END, STEPS };
/* What a message gets right or carries, whatever its bytes say. */
enum { TRUE_NAME = 1, TRUE_HANDLE = 2, WITH_MEMORY = 4, WITH_SOCKET = 8, ANY_BYTES = 16, ANY_LENGTH = 32 };
enum { MOST_STEPS = 64, TURNS = 3, UNIT = 1 << 10 };

static struct stream stream;
static bool freed;
static int listener, own_anchor, peer_anchor, peer_channel;
static char bytes[256 * UNIT];

static enum reason owner_engage(struct stream *unused)
{
	(void)unused;
	return REASON_NONE;
}

static bool owner_waits_on_anchor(struct stream *unused)
{
	(void)unused;
	return false;
}

static void owner_free(struct stream *unused)
{
	(void)unused;
	fuzz_check(!freed);
	freed = true;
}

static void ignore_stream(struct stream *unused)
{
	(void)unused;
}

static void ignore(void)
{
}

static void ignore_invitation(struct stream *invited, const struct iomap_invitation *invitation)
{
	(void)invited, (void)invitation;
}

static const struct stream_owner owner = { owner_engage,
					   owner_waits_on_anchor,
					   owner_waits_on_anchor,
					   ignore_stream,
					   ignore_stream,
					   ignore_invitation,
					   owner_free,
					   ignore,
					   ignore };

static void keep_awake(struct job *job)
{
	(void)job;
}

static void run_loop(void)
{
	static struct job job = { .run = keep_awake };

	for (int i = 0; i < TURNS; i++) {
		loop_post(&job);
		loop_turn();
	}
}

static void set_up_once(void)
{
	settings = (struct settings){ .transports = { { .path = PATH_SHM } },
				      .transport_count = 1,
				      .memory = NEVER,
				      .upgrade_after = INT32_MAX };
	guard_enter();
	service_list_start(&owner);
	upgrade_start();
	listener = socket(AF_INET, SOCK_STREAM, 0);

	struct sockaddr_in loopback = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };

	fuzz_check(!bind(listener, (struct sockaddr *)&loopback, sizeof loopback) && !listen(listener, 1));
	fuzz_check(!loop_open() && !local_open() && !fdinfo_open());
}

/* As if the channel had begun with a knock. */
static void give_proof(struct peer *peer)
{
	struct stat socket;

	fuzz_check(!fstat(peer_anchor, &socket));
	peer->proof.set = HIDDEN(epoll_create1(0));
	peer->proof.socket_device = minor(socket.st_dev);
	fuzz_check(wire_show(peer->proof.set, peer_anchor, (uint64_t)!peer->side << 63));
}

static void begin(bool connector, bool knocked, bool unproven)
{
	struct sockaddr address;
	int client = socket(AF_INET, SOCK_STREAM, 0), pair[2];

	getsockname(listener, &address, &(socklen_t){ sizeof address });
	fuzz_check(!connect(client, &address, sizeof address));

	int server = accept(listener, NULL, NULL);

	own_anchor = connector ? client : server;
	peer_anchor = connector ? server : client;
	fcntl(own_anchor, F_SETFL, O_NONBLOCK);
	anchor_set_linger(peer_anchor, (struct linger){ .l_onoff = 1 });
	freed = false;
	stream_init(&stream, own_anchor, connector);
	stream.anchor.inode = anchor_inode(own_anchor);
	stream.phase = PHASE_SEEKING;
	service_list_add(&stream);

	fuzz_check(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, pair));
	peer_channel = pair[1];

	struct peer *peer =
		peer_open_local(HIDDEN(pair[0]), &(struct ucred){ getpid(), geteuid(), getegid() }, !knocked);

	fuzz_check(peer && (unproven || peer_admit(peer)));
	if (!unproven)
		give_proof(peer);
	run_loop();
}

static int make_memory(uint32_t window)
{
	int fd = shared_create("fuzz", shm_size(least(window, LINK_WINDOW)));

	fuzz_check(pwrite(fd, (uint32_t[]){ SHM_VERSION, window }, 2 * sizeof window, 0) > 0);
	return fd;
}

static void send_message(struct fuzz_input *input)
{
	uint8_t how = fuzz_byte(input);
	struct message message = { .version = MESSAGE_VERSION, .bytes = { 0 } };
	int fd = -1;

	message.type = fuzz_byte(input);
	message.reason = message.from = fuzz_byte(input);
	fuzz_take(input, &message.number, sizeof message.number);
	if (how & ANY_BYTES)
		fuzz_take(input, &message, sizeof message);
	if (how & TRUE_NAME) {
		wire_name(&message, peer_anchor);
		message.transport = transport_code(&settings.transports[0]);
		message.flags |= SEEK_SHOWS | SEEK_BELIEVES;
	}
	if (how & TRUE_HANDLE)
		message.to = stream.attachment.handle;
	if (how & WITH_MEMORY)
		fd = make_memory(message.number);
	else if (how & WITH_SOCKET)
		fd = HIDDEN(socket(AF_UNIX, SOCK_STREAM, 0));
	wire_send(peer_channel, &message, how & ANY_LENGTH ? fuzz_byte(input) % sizeof message : sizeof message, fd);
	hidden_close(&fd);
}

/* The three high bits of the words are flags, so a store is those and a small or a large number. */
static void store(struct fuzz_input *input)
{
	uint8_t place = fuzz_byte(input), high = fuzz_byte(input);
	uint32_t low;

	fuzz_take(input, &low, sizeof low);
	if (!stream.session.link)
		return;

	struct shm_direction *direction = place & 1 ? shm_of(stream.session.link)->tx : shm_of(stream.session.link)->rx;
	_Atomic uint64_t *words[] = { &direction->head, &direction->tail, &direction->origin };
	unsigned index = place / 2;
	uint64_t value = (uint64_t)high << 56 | low;

	if (index < ARRAY_LENGTH(words))
		*words[index] = value;
	else if (index - ARRAY_LENGTH(words) < SHM_NOTICE_WORDS)
		direction->notice[index - ARRAY_LENGTH(words)] = value;
	else
		direction->reader_doorbells = direction->writer_doorbells = direction->ticket = low;
}

static void move_bytes(enum direction direction, struct fuzz_input *input)
{
	uint8_t size = fuzz_byte(input), how = fuzz_byte(input);
	struct iovec part = { bytes, how & 1 ? size * UNIT : size };
	struct transfer transfer = { .direction = direction, .parts = &part, .count = 1, .total = part.iov_len };
	struct snapshot snapshot;

	transfer.flags = MSG_DONTWAIT | MSG_NOSIGNAL | (direction == RX ? how & (MSG_PEEK | MSG_TRUNC) : 0);
	lock(&stream.lock);
	if (stream_is_engaged(&stream))
		ready_events(&stream, READABLE | WRITABLE, &snapshot);
	if (stream_is_engaged(&stream))
		fuzz_check(transfer_run(&stream, &transfer) <= (long)part.iov_len);
	stream_unlock(&stream);
}

static void end_own_side(uint8_t how)
{
	lock(&stream.lock);
	if (how > SHUT_RDWR)
		stream_hand_back(&stream, REASON_REQUESTED, URGENCY_GENTLE + how % URGENCY_FORCED);
	else if (stream_is_engaged(&stream))
		stream_shutdown(&stream, how);
	stream_unlock(&stream);
}

static void take_step(struct fuzz_input *input)
{
	enum step step = fuzz_byte(input) % STEPS;

	if (step == STEP_MESSAGE)
		send_message(input);
	else if (step == STEP_STORE)
		store(input);
	else if (step == STEP_READ || step == STEP_WRITE)
		move_bytes(step == STEP_READ ? RX : TX, input);
	else if (step == STEP_PEER_WRITE)
		send(peer_anchor, bytes, fuzz_byte(input), MSG_DONTWAIT | MSG_NOSIGNAL);
	else if (step == STEP_PEER_END)
		shutdown(fuzz_byte(input) & 1 ? peer_channel : peer_anchor, SHUT_WR);
	else
		end_own_side(fuzz_byte(input));
	run_loop();
}

static void end(void)
{
	uint64_t deadline = clock_now() + 15 * SECOND;

	lock(&stream.lock);
	stream_close(&stream);
	stream_unlock(&stream);
	close(peer_channel);
	close(peer_anchor);
	close(own_anchor);
	while (!freed || !peer_none_left()) {
		fuzz_check(clock_now() < deadline);
		run_loop();
	}
	fuzz_check(!stream.session.link);
}

static int count_hidden(void)
{
	int count = 0;

	for (int fd = hidden_next(0); fd >= 0; fd = hidden_next(fd + 1))
		count++;
	return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };
	uint8_t role = fuzz_byte(&input);

	if (!listener)
		set_up_once();

	int descriptors = count_hidden();

	begin(role & 1, !(role & 2), role == UINT8_MAX);
	for (int i = 0; i < MOST_STEPS && input.size; i++)
		take_step(&input);
	end();
	fuzz_check(count_hidden() == descriptors);
	return 0;
}
