/* Measures many streams between two processes, and prints a "name value" line for each figure. */

#include "tests/lib/namespaces.h"

static const char usage[] =
	"usage: streams many|turnover|crowd [OPTION...]\n"
	"  many       --count streams are made busy for at most --seconds, make --exchanges, and rest --idle seconds\n"
	"  turnover   --count connections are made busy and closed, one after another\n"
	"  crowd      --count pairs of processes play ping-pong for --seconds";

enum { MESSAGE = 64, BULK = 64 << 10, BATCH = 64, BUCKETS = 64 * 16 };

static uint64_t count = 500, seconds = 10, exchanges = 64, idle;
static uint16_t port;
static pid_t server;

static _Noreturn void serve(int listener)
{
	static char bytes[BULK];
	struct epoll_event events[BATCH];
	int set = MUST(epoll_create1(0));

	MUST(epoll_ctl(set, EPOLL_CTL_ADD, listener, &(struct epoll_event){ EPOLLIN, { .fd = listener } }));
	for (;;) {
		for (int i = MUST(epoll_wait(set, events, BATCH, -1)); i-- > 0;) {
			int fd = events[i].data.fd;
			ssize_t length;

			if (fd == listener) {
				fd = answer(listener);
				MUST(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){ EPOLLIN, { .fd = fd } }));
			} else if ((length = MUST(read(fd, bytes, sizeof(bytes))))) {
				CHECK(write(fd, bytes, length) == length);
			} else {
				close(fd);
			}
		}
	}
}

static void start_server(void)
{
	int listener = listen_on(FAMILY_IPV4, &port);

	if (!(server = fork_tied()))
		serve(listener);
	close(listener);
}

static void ask(int fd, size_t length)
{
	CHECK(write(fd, pattern_at(fd), length) == (ssize_t)length);
}

static void expect(int fd, size_t length)
{
	static uint8_t bytes[BULK];

	for (size_t done = 0, got; done < length; done += got)
		CHECK((got = MUST(read(fd, bytes + done, length - done))));
	CHECK(memcmp(bytes, pattern_at(fd), length) == 0);
}

static bool trip_is_fast(int fd)
{
	uint64_t before = kernel_bytes(fd);

	ask(fd, MESSAGE);
	expect(fd, MESSAGE);
	return kernel_bytes(fd) == before;
}

/* What the two processes hold together. */
struct holdings {
	long descriptors, mappings, kibibytes;
};

static long scan_proc(pid_t process, const char *name, const char *format)
{
	char path[64], line[512];
	long total = 0, value;

	snprintf(path, sizeof(path), "/proc/%d/%s", process, name);
	FILE *file = fopen(path, "r");

	CHECK(file);
	while (fgets(line, sizeof(line), file))
		total += !format ? 1 : sscanf(line, format, &value) == 1 ? value : 0;
	fclose(file);
	return total;
}

static long count_descriptors(pid_t process)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/%d/fd", process);
	return count_entries(path);
}

/* Files are left out: their share changes with the other processes that map them. */
static long kibibytes_of(pid_t process)
{
	return scan_proc(process, "smaps_rollup", "Pss_Anon: %ld") +
	       scan_proc(process, "smaps_rollup", "Pss_Shmem: %ld");
}

static struct holdings holdings(void)
{
	return (struct holdings){ count_descriptors(getpid()) + count_descriptors(server),
				  scan_proc(getpid(), "maps", NULL) + scan_proc(server, "maps", NULL),
				  kibibytes_of(getpid()) + kibibytes_of(server) };
}

static uint64_t cpu_time(void)
{
	struct timespec ours, theirs;
	clockid_t clock;

	CHECK(clock_getcpuclockid(server, &clock) == 0);
	MUST(clock_gettime(clock, &theirs));
	MUST(clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &ours));
	return (ours.tv_sec + theirs.tv_sec) * SECOND + ours.tv_nsec + theirs.tv_nsec;
}

static double cpu_percent_over(uint64_t time)
{
	uint64_t before = cpu_time();

	pause_for(time);
	return 100.0 * (cpu_time() - before) / time;
}

static void make_all_busy(const int *fds)
{
	uint64_t began = clock_now(), deadline = began + seconds * SECOND, fast, capped = 0, mostly_fast_at = NEVER;

	do {
		for (int round = 0; round < 2; round++) {
			for (uint64_t i = 0; i < count; i++)
				ask(fds[i], MESSAGE);
			for (uint64_t i = 0; i < count; i++)
				expect(fds[i], MESSAGE);
		}
		fast = capped = 0;
		for (uint64_t i = 0; i < count; i++) {
			fast += trip_is_fast(fds[i]);
			capped += reason_of(fds[i]) == REASON_MEMORY;
		}
		if (fast * 100 >= count * 95)
			mostly_fast_at = least(mostly_fast_at, clock_now());
	} while (is_preloaded() && fast + capped < count && clock_left(deadline));
	printf("fast %" PRIu64 "\ncapped %" PRIu64 "\n", fast, capped);
	printf("mostly_fast_ms %" PRIu64 "\n", (mostly_fast_at - began) / MILLISECOND);
}

/* Far more bytes than a page holds pass through each ring. */
static void weigh_small_messages(const int *fds, struct holdings cold)
{
	for (uint64_t i = 0; i < count; i++) {
		for (uint64_t round = 0; round < exchanges; round++) {
			ask(fds[i], 8 * MESSAGE);
			expect(fds[i], 8 * MESSAGE);
		}
	}
	printf("small_bytes_each %ld\n", (holdings().kibibytes - cold.kibibytes) * 1024 / (long)count);
}

/* One stream talks while the others stay in both ends' sets. The best batch is the least disturbed one. */
static void time_epoll(const int *fds)
{
	int set = MUST(epoll_create1(0));
	uint64_t best = NEVER;
	struct epoll_event event;

	for (uint64_t i = 0; i < count; i++)
		MUST(epoll_ctl(set, EPOLL_CTL_ADD, fds[i], &(struct epoll_event){ EPOLLIN, { .fd = fds[i] } }));
	for (uint64_t end = clock_now() + SECOND / 4, start; (start = clock_now()) < end;) {
		for (int i = 0; i < 200; i++) {
			ask(fds[0], MESSAGE);
			CHECK(epoll_wait(set, &event, 1, -1) == 1 && event.data.fd == fds[0]);
			expect(fds[0], MESSAGE);
		}
		best = least(best, (clock_now() - start) / 200);
	}
	printf("epoll_round_trip_ns %" PRIu64 "\n", best);
	close(set);
}

static void rest(const int *fds, struct holdings cold)
{
	for (uint64_t i = 0; i < count; i++) {
		ask(fds[i], BULK);
		expect(fds[i], BULK);
	}
	printf("busy_bytes_each %ld\n", (holdings().kibibytes - cold.kibibytes) * 1024 / (long)count);
	pause_for(idle * SECOND / 8);
	printf("early_idle_cpu_percent %.4f\n", cpu_percent_over(idle * SECOND / 2));
	pause_for(idle * SECOND * 3 / 8);
	printf("idle_bytes_each %ld\n", (holdings().kibibytes - cold.kibibytes) * 1024 / (long)count);
	printf("late_idle_cpu_percent %.4f\n", cpu_percent_over(idle * SECOND / 8));
	for (uint64_t i = 0; i < count; i++)
		trip_is_fast(fds[i]);
}

static void measure_many(void)
{
	int *fds = calloc(count, sizeof(*fds));

	CHECK(fds);
	start_server();
	pattern_at(0); /* its table is no stream's memory */
	struct holdings cold = holdings();
	long ours = count_descriptors(getpid());

	for (uint64_t i = 0; i < count; i++)
		fds[i] = dial(FAMILY_IPV4, port);
	make_all_busy(fds);
	weigh_small_messages(fds, cold);
	/* By now the last searches have ended. The server has a listener and a set besides. */
	printf("hidden_descriptors %ld\n",
	       (long)most(count_descriptors(getpid()), count_descriptors(server) - 1) - ours - (long)count);
	time_epoll(fds);
	if (idle)
		rest(fds, cold);
	free(fds);
}

static bool open_use_and_close(void)
{
	uint64_t deadline = clock_now() + seconds * SECOND;
	int fd = dial(FAMILY_IPV4, port);
	bool fast;

	while (!(fast = trip_is_fast(fd)) && is_preloaded() && clock_left(deadline))
		;
	close(fd);
	return fast;
}

/* The smallest of several looks, since the last connections are still being cleared away. */
static struct holdings settled_holdings(void)
{
	struct holdings lowest = holdings();

	for (int i = 0; i < 10; i++) {
		pause_for(20 * MILLISECOND);
		struct holdings now = holdings();

		lowest = (struct holdings){ least(lowest.descriptors, now.descriptors),
					    least(lowest.mappings, now.mappings),
					    least(lowest.kibibytes, now.kibibytes) };
	}
	return lowest;
}

static void measure_turnover(void)
{
	uint64_t fast = 0;

	start_server();
	for (uint64_t i = 0; i < least(count / 4, 2000); i++)
		open_use_and_close();
	struct holdings before = settled_holdings();

	for (uint64_t i = 0; i < count; i++)
		fast += open_use_and_close();
	struct holdings after = settled_holdings();

	printf("fast %" PRIu64 "\nmore_descriptors %ld\nmore_mappings %ld\nmore_kibibytes %ld\n", fast,
	       after.descriptors - before.descriptors, after.mappings - before.mappings,
	       after.kibibytes - before.kibibytes);
}

/* Sixteen buckets for each power of two. */
static unsigned bucket_of(uint64_t time)
{
	unsigned power = 63 - __builtin_clzll(time | 16);

	return power * 16 + (time >> (power - 4) & 15);
}

static _Noreturn void play_ping_pong(uint64_t start, _Atomic uint64_t *totals)
{
	static uint64_t buckets[BUCKETS];

	start_server();
	int fd = dial(FAMILY_IPV4, port);

	for (uint64_t before = clock_now(), after; before < start + seconds * SECOND; before = after) {
		ask(fd, MESSAGE);
		expect(fd, MESSAGE);
		after = clock_now();
		buckets[bucket_of(after - before)] += before >= start;
	}
	for (unsigned i = 0; i < BUCKETS; i++)
		totals[i] += buckets[i];
	_exit(0);
}

static void measure_crowd(void)
{
	_Atomic uint64_t *totals = shared_new(BUCKETS * sizeof(*totals), NULL);
	uint64_t start = clock_now() + SECOND / 2, trips = 0, below = 0;
	pid_t players[count];
	unsigned bucket = 0;

	for (uint64_t i = 0; i < count; i++)
		if (!(players[i] = fork_tied()))
			play_ping_pong(start, totals);
	for (uint64_t i = 0; i < count; i++)
		CHECK(reap(players[i]) == 0);
	for (unsigned i = 0; i < BUCKETS; i++)
		trips += totals[i];
	CHECK(trips);
	while ((below += totals[bucket]) * 100 < trips * 99)
		bucket++;
	printf("trips_per_second %" PRIu64 "\np99_ns %" PRIu64 "\n", trips / seconds,
	       (UINT64_C(17) + bucket % 16) << (bucket / 16) >> 4);
}

int main(int argument_count, char **arguments)
{
	const struct number_option numbers[] = { { "count", &count },
						 { "seconds", &seconds },
						 { "exchanges", &exchanges },
						 { "idle", &idle },
						 { NULL, NULL } };
	const char *mode = argument_count > 1 ? arguments[1] : "";
	struct rlimit limit;

	if (parse_options(argument_count - 1, arguments + 1, numbers, usage) || !count || !seconds)
		fail("%s", usage);
	MUST(getrlimit(RLIMIT_NOFILE, &limit));
	MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ limit.rlim_max, limit.rlim_max }));
	isolate_network();
	if (!strcmp(mode, "many"))
		measure_many();
	else if (!strcmp(mode, "turnover"))
		measure_turnover();
	else if (!strcmp(mode, "crowd"))
		measure_crowd();
	else
		fail("%s", usage);
	if (server)
		kill(server, SIGKILL);
	return 0;
}
