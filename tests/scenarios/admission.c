/* Who is taken for the other end of a connection. */
#include "tests/scenarios/scenario.h"

enum { TWINS = 2, SERVER_PORT = 7000, CLIENT_PORT = 7001, ROUNDS = 2000 };

static int bound_socket(uint16_t port, struct sockaddr_in *address)
{
	int fd = MUST(socket(AF_INET, SOCK_STREAM, 0));

	*address = (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) }, { 0 } };
	MUST(bind(fd, (struct sockaddr *)address, sizeof *address));
	return fd;
}

/* In a new network namespace, where this process then stays. */
static void connect_twin(int *client, int *server)
{
	struct sockaddr_in address;

	if (!isolate_network())
		skip("unshare is not allowed");
	*client = bound_socket(CLIENT_PORT, &address);

	int listener = bound_socket(SERVER_PORT, &address);

	MUST(listen(listener, 1));
	MUST(connect(*client, (struct sockaddr *)&address, sizeof address));
	*server = answer(listener);
	close(listener);
}

/* Each byte is the number of the connection that it was sent on. */
static bool has_own_number(int fd, int number)
{
	char byte;
	ssize_t length = MUST(read(fd, &byte, 1));

	CHECK(!length || byte == number);
	return length;
}

static void play_round(const int *servers)
{
	for (int twin = 0; twin < TWINS; twin++)
		CHECK(write(servers[twin], &(char){ (char)twin }, 1) == 1);
	for (int twin = 0; twin < TWINS; twin++)
		CHECK(has_own_number(servers[twin], twin));
}

SCENARIO(twin_connections_in_two_namespaces_never_mix)
{
	int clients[TWINS], servers[TWINS];

	skip_if_sanitized();
	for (int twin = 0; twin < TWINS; twin++)
		connect_twin(&clients[twin], &servers[twin]);
	peer = fork_tied();
	for (int twin = 0; twin < TWINS; twin++)
		close(peer ? clients[twin] : servers[twin]);
	for (int twin = 0; !peer; twin = !twin) {
		if (!has_own_number(clients[twin], twin))
			_exit(0);
		CHECK(write(clients[twin], &(char){ (char)twin }, 1) == 1);
	}

	/* Only the twin of this namespace can be looked up, and so leave the kernel. */
	uint64_t before[TWINS];

	do {
		for (int twin = 0; twin < TWINS; twin++)
			before[twin] = kernel_received(servers[twin]);
		for (int i = 0; i < ROUNDS; i++)
			play_round(servers);
		CHECK(kernel_received(servers[0]) == before[0] + ROUNDS);
	} while (is_preloaded() && kernel_received(servers[1]) != before[1]);
	finish(servers[0]);
}

SCENARIO(process_that_cannot_be_dumped_upgrades)
{
	if (!geteuid())
		MUST(setresuid(NOBODY, NOBODY, NOBODY));
	MUST(prctl(PR_SET_DUMPABLE, 0));
	finish(open_stream(NULL));
}

SCENARIO(process_in_a_chroot_upgrades)
{
	skip_if_sanitized();
	if (transport_is_fabric())
		skip("libfabric cannot be loaded there");

	int fd = open_cold(NULL);

	enter_empty_root();
	expect_fast(fd);
	/* Which ends the service thread. */
	MUST(setgid(getgid()));
	expect_fast(fd);
	finish(fd);
}

static void *upgrade_and_exit(void *main_thread)
{
	join(*(pthread_t *)main_thread);
	finish(open_stream(NULL));
	_exit(0);
}

SCENARIO(process_without_its_main_thread_upgrades)
{
	static pthread_t main_thread;

	skip_if_sanitized();
	main_thread = pthread_self();
	CHECK(!pthread_create(&(pthread_t){ 0 }, NULL, upgrade_and_exit, &main_thread));
	pthread_exit(NULL);
}
