/* Short connections and pools between two processes with default settings. Runs the scenario that it is given. */
#include <netinet/in.h>

#include "rstream/peer/link_requests.h"
#include "rstream/peer/pooled_links.h"
#include "tests/lib/namespaces.h"

enum { MESSAGE = 64, LIFE = 20, IN_A_ROW = 20, POOL = 100, NOBODY = 12345 };
/* The first byte of a request. The server echoes each, but leaves that to an heir where it makes one. */
enum { ECHO, FORK, EXEC, DIE };

static const uint64_t PATIENCE = 30 * SECOND;

static uint16_t port;
static pid_t server;
static uid_t server_user, forger; /* 0 for ours */

/* A change of user unties a child from its parent. */
static void become(uid_t user)
{
	MUST(setresuid(user, user, user));
	MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
}

static bool read_message(int fd, uint8_t *bytes)
{
	return MUST(recv(fd, bytes, MESSAGE, MSG_WAITALL)) == MESSAGE;
}

static _Noreturn void be_heir(int fd, uint8_t *bytes)
{
	CHECK(write(fd, bytes, MESSAGE) == MESSAGE);
	if (bytes[0] == EXEC) {
		MUST(dup2(fd, STDIN_FILENO));
		MUST(dup2(fd, STDOUT_FILENO));
		unsetenv("LD_PRELOAD");
		MUST(execlp("cat", "cat", NULL));
	}
	while (read_message(fd, bytes))
		CHECK(write(fd, bytes, MESSAGE) == MESSAGE);
	_exit(0);
}

static bool serve_request(int fd)
{
	uint8_t bytes[MESSAGE];

	if (!read_message(fd, bytes))
		return false;
	if (bytes[0] == FORK || bytes[0] == EXEC) {
		if (!fork_tied())
			be_heir(fd, bytes);
		return false;
	}
	CHECK(write(fd, bytes, MESSAGE) == MESSAGE);
	if (bytes[0] == DIE)
		raise(SIGKILL);
	return true;
}

static _Noreturn void serve(int listener)
{
	struct epoll_event event = { EPOLLIN, { .fd = listener } };
	int set = MUST(epoll_create1(EPOLL_CLOEXEC));

	signal(SIGCHLD, SIG_IGN);
	if (server_user)
		become(server_user);
	MUST(epoll_ctl(set, EPOLL_CTL_ADD, listener, &event));
	while (MUST(epoll_wait(set, &event, 1, -1))) {
		if (event.data.fd == listener) {
			event.data.fd = answer(listener);
			MUST(epoll_ctl(set, EPOLL_CTL_ADD, event.data.fd, &event));
		} else if (!serve_request(event.data.fd)) {
			MUST(epoll_ctl(set, EPOLL_CTL_DEL, event.data.fd, NULL));
			close(event.data.fd);
		}
	}
	_exit(1);
}

static void start_server(void)
{
	int listener = listen_on(FAMILY_IPV4, &port);

	if (!(server = fork_tied()))
		serve(listener);
	close(listener);
}

/* Whether both ways bypassed the kernel. */
static bool trip(int fd, uint8_t order)
{
	static uint64_t serial;
	uint64_t before = kernel_bytes(fd);
	uint8_t request[MESSAGE], reply[MESSAGE];

	memcpy(request, pattern_at(serial++), MESSAGE);
	request[0] = order;
	CHECK(write(fd, request, MESSAGE) == MESSAGE);
	CHECK(read_message(fd, reply) && !memcmp(request, reply, MESSAGE));
	return kernel_bytes(fd) == before;
}

static unsigned trips(int fd, unsigned count)
{
	unsigned fast = 0;

	while (count--)
		fast += trip(fd, ECHO);
	return fast;
}

static unsigned live(unsigned life)
{
	int fd = dial(FAMILY_IPV4, port);
	unsigned fast = trips(fd, life);

	close(fd);
	return fast;
}

static void get_acquainted(void)
{
	uint64_t deadline = clock_now() + PATIENCE;

	for (unsigned streak = 0; streak < IN_A_ROW; streak = live(LIFE) >= LIFE - 3 ? streak + 1 : 0)
		CHECK(clock_left(deadline));
}

/* This process's mappings of one name. Their inodes do not show their age, as each core has a range of its own. */
struct mappings {
	unsigned count;
	uint64_t inode_sum;
	char *starts[2 * POOL];
};

static struct mappings mappings_of(const char *name)
{
	struct mappings found = { 0 };
	FILE *file = fopen("/proc/self/maps", "r");
	uint64_t offset, inode;
	char line[512];
	void *start;

	CHECK(file);
	while (fgets(line, sizeof line, file)) {
		if (!strstr(line, name) ||
		    sscanf(line, "%p-%*x %*s %" SCNx64 " %*s %" SCNu64, &start, &offset, &inode) != 3 || offset)
			continue;
		if (found.count < ARRAY_LENGTH(found.starts))
			found.starts[found.count] = start;
		found.count++;
		found.inode_sum += inode;
	}
	fclose(file);
	return found;
}

static void links_are_reused_and_then_dropped(void)
{
	unsigned fast = 0, made = 0;

	get_acquainted();
	for (uint64_t i = 0, sum = 0; i < 200; i++) {
		uint64_t before = sum;

		fast += live(LIFE);
		sum = mappings_of("fabsock-rings").inode_sum;
		made += sum != before;
	}
	CHECK(fast > 200 * LIFE / 2 && made < 50);

	int burst[POOL];

	for (int i = 0; i < POOL; i++)
		trips(burst[i] = dial(FAMILY_IPV4, port), LIFE);
	CHECK(mappings_of("fabsock-rings").count > POOL / 2);
	for (int i = 1; i < POOL; i++)
		close(burst[i]);
	for (uint64_t deadline = clock_now() + PATIENCE; mappings_of("fabsock-rings").count > 1; trips(burst[0], 1)) {
		CHECK(clock_left(deadline));
		pause_for(50 * MILLISECOND);
	}
	close(burst[0]);
}

static void stay_cold(unsigned life)
{
	char path[32];

	snprintf(path, sizeof path, "/proc/%d/task", server);
	for (int i = 0; i < 500; i++)
		CHECK(!live(life) && count_entries("/proc/self/task") == 1 && count_entries(path) == 1);
}

static void single_requests_stay_cold(void)
{
	stay_cold(1);
}

static void short_lives_stay_cold(void)
{
	stay_cold(LIFE);
}

/* No stream makes the 128 calls that would make it busy by itself. */
static void quiet_pool_moves(void)
{
	unsigned fast = 0;
	int fds[POOL];

	for (int i = 0; i < POOL; i++)
		fds[i] = dial(FAMILY_IPV4, port);
	for (int round = 0; round < 60 && fast < POOL; round++) {
		pause_for(50 * MILLISECOND);
		fast = 0;
		for (int i = 0; i < POOL; i++)
			fast += trip(fds[i], ECHO);
	}
	CHECK(fast == POOL);
}

static void server_hands_streams_on(void)
{
	for (int i = 0; i < 12; i++) {
		get_acquainted();

		int fd = dial(FAMILY_IPV4, port);

		trips(fd, i / 2);
		trip(fd, i % 2 ? FORK : EXEC);
		trips(fd, LIFE);
		MUST(shutdown(fd, SHUT_WR));
		CHECK(read(fd, &(char){ 0 }, 1) == 0);
		close(fd);
	}
}

/* The request is the parent's, which never looks at the answer. */
static void client_hands_streams_on(void)
{
	for (int i = 0; i < 8; i++) {
		get_acquainted();

		uint8_t bytes[MESSAGE] = { ECHO };
		int fd = dial(FAMILY_IPV4, port);

		CHECK(write(fd, bytes, MESSAGE) == MESSAGE);

		pid_t heir = fork_tied();

		if (!heir) {
			CHECK(read_message(fd, bytes));
			trips(fd, i);
			MUST(shutdown(fd, SHUT_WR));
			_exit(read(fd, bytes, 1) != 0);
		}
		CHECK(reap(heir) == 0);
		close(fd);
	}
}

static void server_dies(void)
{
	for (int i = 0; i < 4; i++) {
		get_acquainted();

		int fd = dial(FAMILY_IPV4, port);

		trips(fd, i);
		trip(fd, DIE);
		CHECK(read(fd, &(char){ 0 }, 1) == 0);
		close(fd);
		reap(server);
		start_server();
	}
}

/* A link request is shown to the peer that answered last, so here the right one has to ask each time. */
static void servers_take_turns(void)
{
	uint16_t ports[2] = { port };

	start_server();
	ports[1] = port;
	for (int i = 0; i < 2; i++)
		for (int kept = dial(FAMILY_IPV4, ports[i]); !trip(kept, ECHO);)
			continue;
	for (uint64_t deadline = clock_now() + PATIENCE, turn = 0, streak = 0; streak < IN_A_ROW; turn++) {
		CHECK(clock_left(deadline));
		port = ports[turn % 2];
		streak = live(LIFE) >= LIFE - 4 ? streak + 1 : 0;
	}
}

/* A peer forges a link request for a connection that is not its own. */
struct forgery {
	_Atomic uint32_t asked, done, ports;
};

static uint16_t local_port_of(int fd)
{
	struct sockaddr_in address = { 0 };

	MUST(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){ sizeof address }));
	return ntohs(address.sin_port);
}

/* Both lists and every entry, so that it needs to know neither its side nor the hash. */
static void fill_table(struct request_table *table, uint64_t entry)
{
	for (int side = 0; side < 2; side++) {
		table->lists[side].count = entry != 0;
		for (int i = 0; i < REQUEST_ENTRIES; i++)
			table->lists[side].entries[i] = entry;
	}
}

static bool has_answer(const struct request_table *table)
{
	for (int i = 0; i < 2 * REQUEST_ENTRIES; i++)
		if (table->lists[i % 2].entries[i / 2] >> 32 >= REQUEST_REVOKED)
			return true;
	return false;
}

static _Noreturn void forge_request(struct forgery *forgery)
{
	if (forger)
		become(forger);
	get_acquainted();

	int kept = dial(FAMILY_IPV4, port);

	while (!trip(kept, ECHO))
		continue;
	word_set(&forgery->done, 1);
	CHECK(word_await(&forgery->asked, 1, clock_now() + PATIENCE));

	struct request_table *table = (void *)mappings_of("fabsock-wishes").starts[0];

	CHECK(table);
	fill_table(table, (uint64_t)REQUEST_OPEN << 32 | forgery->ports);
	word_set(&forgery->done, 2);
	CHECK(word_await(&forgery->asked, 2, clock_now() + PATIENCE));
	_exit(has_answer(table));
}

static void stranger_gets_no_answer(void)
{
	struct forgery *forgery = shared_new(sizeof *forgery, NULL);
	pid_t stranger = fork_tied();

	if (!stranger)
		forge_request(forgery);
	CHECK(word_await(&forgery->done, 1, clock_now() + PATIENCE));

	int fd = dial(FAMILY_IPV4, port);

	forgery->ports = request_ports(local_port_of(fd), port);
	word_set(&forgery->asked, 1);
	CHECK(word_await(&forgery->done, 2, clock_now() + PATIENCE));
	CHECK(!trips(fd, 6));
	word_set(&forgery->asked, 2);
	CHECK(reap(stranger) == 0);
}

static struct pooled_header *header_of(const struct mappings *links, unsigned index)
{
	return (void *)(links->starts[index] + POOLED_HEADER_AT);
}

/* Answers this connection's request with the first pooled link, as a peer would. Each pooled link gets the right
 * header. */
static void forge_answer(const struct mappings *links, int near, int far, uint16_t far_port)
{
	struct pooled_header header = { .handles = { UINT32_MAX }, .inodes = { inode_of(far), inode_of(near) } };
	struct request_table *table = (void *)mappings_of("fabsock-wishes").starts[0];

	CHECK(table);
	for (unsigned i = 0; i < links->count; i++)
		if (header_of(links, i)->is_free)
			*header_of(links, i) = header;
	fill_table(table, (uint64_t)REQUEST_ANSWERED << 32 | request_ports(local_port_of(near), far_port));
}

/* Our one peer is the forger. The words are written here, in the memory that it could write them to. */
static void answer_of_stranger_is_refused(void)
{
	uint16_t own_port;
	uint8_t bytes[MESSAGE];
	int listener = listen_on(FAMILY_IPV4, &own_port), kept;

	kill(server, SIGKILL);
	server_user = forger;
	start_server();
	for (kept = dial(FAMILY_IPV4, port); !trip(kept, ECHO);)
		continue;
	for (uint64_t deadline = clock_now() + PATIENCE; mappings_of("fabsock-rings").count < 2; live(LIFE))
		CHECK(clock_left(deadline));

	pause_for(200 * MILLISECOND);

	struct mappings links = mappings_of("fabsock-rings");
	unsigned given_back = 0;

	CHECK(links.count <= ARRAY_LENGTH(links.starts));

	/* Nothing reads the other ends, so they stay cold. These make the service busy, and the last has a link
	 * request. */
	int near = -1, far = -1;

	for (int i = 0; i < POOL; i++) {
		near = dial(FAMILY_IPV4, own_port);
		far = answer(listener);
		for (int call = 0; call < 8; call++)
			CHECK(write(near, pattern_at(0), MESSAGE) == MESSAGE);
	}
	forge_answer(&links, near, far, own_port);
	CHECK(write(near, pattern_at(0), MESSAGE) == MESSAGE);
	for (unsigned i = 0; i < links.count; i++) {
		CHECK(!header_of(&links, i)->handles[1]);
		given_back += header_of(&links, i)->is_free;
	}
	CHECK(given_back == 1 && read_message(far, bytes));
}

int main(int count, char **arguments)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} scenarios[] = {
		{ "reuse", links_are_reused_and_then_dropped },
		{ "single", single_requests_stay_cold },
		{ "cold", short_lives_stay_cold },
		{ "pool", quiet_pool_moves },
		{ "server-heirs", server_hands_streams_on },
		{ "client-heirs", client_hands_streams_on },
		{ "turns", servers_take_turns },
		{ "death", server_dies },
		{ "forged-answer", answer_of_stranger_is_refused },
		{ "forged-request", stranger_gets_no_answer },
	};

	isolate_network();
	forger = count == 3 ? NOBODY : 0;
	for (size_t i = 0; count >= 2 && i < ARRAY_LENGTH(scenarios); i++) {
		if (strcmp(arguments[1], scenarios[i].name) != 0)
			continue;
		start_server();
		scenarios[i].run();
		kill(server, SIGKILL);
		return 0;
	}
	fail("usage: pooled NAME [as-another-user]");
}
