/* What the C test programs that run under the interposer share: connections, checkable bytes and the kernel's counters.
 */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/base/common.h"
#include "rstream/base/reason.h"
#include "tests/lib/musl.h"
#include "tests/lib/unseen.h"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum { SANITIZED = true };
#else
enum { SANITIZED = false };
#endif

/* Prints one line and ends the process with status 1. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define CHECK(condition) ((condition) ? (void)0 : fail("%s:%d: not %s (errno: %m)", __FILE__, __LINE__, #condition))
#define MUST(call) must(call, #call, __FILE__, __LINE__)

static inline long must(long result, const char *call, const char *file, int line)
{
	if (result < 0)
		fail("%s:%d: %s: %m", file, line, call);
	return result;
}

uint64_t random_next(uint64_t *state);

static inline uint64_t random_below(uint64_t *state, uint64_t limit)
{
	return random_next(state) % limit;
}

/* From 1 to limit, with every order of magnitude as likely as another. */
uint64_t random_size(uint64_t *state, uint64_t limit);

/* An index into the table, by the entries' member `weight`. */
#define RANDOM_WEIGHTED(state, table, count) random_weighted(state, &(table)->weight, sizeof *(table), count)
unsigned random_weighted(uint64_t *state, const unsigned *weights, size_t stride, unsigned count);

/* An endless stream in which any slip shows. PATTERN_SPAN bytes can be read at any offset. */
enum { PATTERN_PERIOD = 300007, PATTERN_SPAN = PATTERN_PERIOD };
const uint8_t *pattern_at(uint64_t offset);
/* A new file that holds pattern_at(offset) at offset % PATTERN_PERIOD. */
int pattern_file(void);

void pause_for(uint64_t time);

struct number_option {
	const char *name; /* NULL ends a list */
	uint64_t *value;
};

/* Returns the value for LD_PRELOAD, or fails if its last library is missing. */
const char *checked_preload(const char *list);
/* Takes "--NAME NUMBER" for each of the list, and returns the value of "--preload", or NULL. */
const char *parse_options(int count, char **arguments, const struct number_option *numbers, const char *usage);

/* Zeroed memory that children share. With `fd`, also across exec, where shared_map finds it again. */
void *shared_new(size_t size, int *fd);
void *shared_map(int fd, size_t size);
void word_set(_Atomic uint32_t *word, uint32_t value);
void word_add(_Atomic uint32_t *word);
/* Sleeps until the word has reached the value; false at the deadline. */
bool word_await(_Atomic uint32_t *word, uint32_t value, uint64_t deadline);

/* Replaces the process by this program, with LD_PRELOAD set to `preload`, or unset for NULL. */
_Noreturn void exec_self(const char *preload, char *const arguments[]);
/* Whether this process was started with LD_PRELOAD. */
bool is_preloaded(void);
/* Whether FABSOCK_TRANSPORT names anything but shm. */
bool transport_is_fabric(void);
/* fork, for a child that must not outlive its parent. */
pid_t fork_tied(void);
/* The status as a shell gives it. */
int reap(pid_t child);
/* Leaves the child to be reaped. False for 0. */
bool has_exited(pid_t child);
uint64_t inode_of(int fd);
unsigned count_entries(const char *folder);

enum family { FAMILY_IPV4, FAMILY_IPV6, FAMILY_MAPPED, FAMILY_COUNT };
/* These use loopback, and set TCP_NODELAY. Without IPv6, listen_on returns -1 for its families. */
int listen_on(enum family family, uint16_t *port);
int dial(enum family family, uint16_t port);
int answer(int listener);
void set_option(int fd, int level, int name, int value);
int option_of(int fd, int level, int name);
void keep_alive(int fd, int idle, int interval, int count);
void set_nonblocking(int fd, bool wanted);
/* SCM_RIGHTS on a Unix socket. */
void send_descriptor(int channel, int fd);
int receive_descriptor(int channel);

/* The kernel's view of a socket, asked past the interposer. */
int kernel_state(int fd);
int kernel_events(int fd);
uint64_t kernel_received(int fd);
uint64_t kernel_consumed(int fd);
/* False if the descriptor has been closed. */
bool ask_kernel_consumed(int fd, uint64_t *consumed);
uint64_t kernel_sent(int fd);
/* Sent and received together. */
uint64_t kernel_bytes(int fd);
/* The bytes that it has sent, and those that it still holds back. */
uint64_t kernel_taken(int fd);

/* The interposer's options for tests. Without it they do nothing, and force_busy returns false. */
enum path path_of(int fd);
enum reason reason_of(int fd);
void force_hand_back(int fd);
bool force_busy(int fd);
