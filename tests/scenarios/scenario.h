/*
 * A scenario is a small program that passes on kernel TCP and must pass under the interposer. Each runs in a process of
 * its own. Under the interposer, its stream has left the kernel before the scenario proper begins.
 */
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/syscall.h>

#include "tests/lib/namespaces.h"
#include "tests/lib/ways.h"

struct scenario {
	const char *file, *name;
	void (*run)(void);
	struct scenario *next;
};

void scenario_add(struct scenario *scenario);

#define SCENARIO(name)                                                                                                 \
	static void name(void);                                                                                        \
	__attribute__((constructor)) static void add_##name(void)                                                      \
	{                                                                                                              \
		static struct scenario scenario = { __FILE__, #name, name, NULL };                                     \
		scenario_add(&scenario);                                                                               \
	}                                                                                                              \
	static void name(void)

#define FAILS(call, error) CHECK((call) == -1 && errno == (error))
/* Waits for a condition, as long as the scenario's deadline allows. */
#define EVENTUALLY(condition)                                                                                          \
	while (!(condition))                                                                                           \
	pause_for(200 * MICROSECOND)

enum { LOAD = 30000, NOBODY = 65534, PATIENCE = 30000 /* milliseconds */, SKIPPED = 77 /* an exit status */ };

_Noreturn void skip(const char *reason);
/* The runtimes of the sanitizers make system calls, start threads and put off signals of their own. */
void skip_if_sanitized(void);

/* This program's path, and the process at the far end of the latest stream. */
extern char program[];
extern pid_t peer;

typedef void stream_function(int fd);

/* A new connection to a child that echoes until `hand_over`, and then runs `then` if there is one. */
int open_cold(stream_function *then);
/* Falls back to IPv4. */
int open_cold_on(enum family family, stream_function *then);
int open_stream(stream_function *then);
/* With LOAD bytes waiting unread. */
int open_loaded(void);
void hand_over(int fd);
/* The peer's echo. True when it was told to hand over, and false at the end of the stream. */
bool echo(int fd);
/* A peer that writes a byte now and again, and drops what it gets, until the end of the stream. */
void tick_and_discard(int fd);
/* Ends the stream in order, and checks that the peer is content. */
void finish(int fd);

/* Ping-pong until the kernel no longer counts the bytes; just once without the interposer. */
void expect_fast(int fd);
void round_trip(int fd);
void send_pattern(int fd, size_t length);
void expect_pattern(int fd, size_t length);
/* The pattern between two offsets. */
void send_range(int fd, uint64_t from, uint64_t to);
void expect_range(int fd, uint64_t from, uint64_t to);
void expect_load(int fd);
void close_plainly(int fd);
void read_a_byte(int fd);
void expect_end(int fd);
void await_queued(int fd, int length);
void load(int fd);
/* Reads what `load` left and makes a round trip. Running the program as "scenarios carry-on FD" does the same. */
void carry_on(int fd);

/* Runs the function in a child, which then calls _exit. */
pid_t in_child(stream_function *function, int fd);
/* The child gets one end of a socket pair, and the caller the other. Started first, it has a stream by SCM_RIGHTS
 * alone. */
int start_receiver(stream_function *function, pid_t *receiver);
/* Runs the function in a thread, and returns once that thread sleeps. */
pthread_t in_sleeping_thread(stream_function *function, int fd);
/* Returns when the child has stopped. */
void stop(pid_t child);
void *join(pthread_t thread);
/* The letter in /proc/THREAD/stat. */
char state_of(pid_t thread);
void await_sleep(pid_t thread);
void enter_empty_root(void);
void empty_handler(int number);
void handle(int number, void (*handler)(int), int flags);
bool is_blocked(int number);
/* SIGALRM at this interval in microseconds; 0 stops it. */
void tick(long interval);
int watch(int set, int operation, int fd, uint32_t events);
/* The events of the one entry that is ready, or 0. */
uint32_t ready(int set, int timeout);
