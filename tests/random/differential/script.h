/*
 * A script is a list of steps for the two ends of one or two connections. Each step decides from the model whether it
 * can run, so any part of a script is a script too. A step describes what it saw in words, and those are compared.
 */
#pragma once

#include "tests/lib/ends.h"
#include "tests/lib/ways.h"

enum { MAX_STEPS = 96, CONNECTIONS = 2, SLOTS = 4, MAX_WATCHES = 8, OUTCOME_SIZE = 160 };
/* So few unread bytes always fit in the kernel's buffers, which makes writes and POLLOUT deterministic. */
enum { MAX_UNREAD = 40000 };

enum place { HERE, IN_THREAD, IN_CHILD };

struct step {
	uint8_t kind, end, slot, way, place;
	bool eager; /* does not let things settle first, and relies on being woken */
	uint32_t size;
	uint64_t dice; /* seeds the step's other choices */
};

struct script {
	uint64_t seed;
	unsigned count, connections;
	enum family family;
	bool mortal; /* the ends run in processes of their own, which may exit and exec */
	struct step steps[MAX_STEPS];
};

enum trait {
	PAIRED = 1, /* both ends run it, at the same time */
	MOVABLE = 2, /* may run in a thread or a child */
	MORTAL = 4,
};

struct kind { /* NOLINT(clang-analyzer-optin.performance.Padding): in the order that its table reads best */
	const char *name;
	void (*run)(const struct step *step);
	unsigned weight, traits;
	uint32_t largest;
	const char *const *ways;
	unsigned way_count;
};

extern const struct kind kinds[];

void script_generate(struct script *script, uint64_t seed, unsigned mortal_percent);
void step_print(const struct step *step, FILE *out);

/* What the script has done to one end of a connection. */
struct side {
	uint64_t sent, consumed;
	bool open, shut_read, shut_write, lingerless, nonblocking;
	bool reset; /* an RST has arrived or is on its way */
};

struct slot {
	int fd; /* -1 when closed */
	unsigned connection;
};

/* An entry of an end's epoll set, with what had arrived when the set was last asked. */
struct watch {
	bool used, changed, spent, saw_finish, saw_reset;
	int fd;
	unsigned connection;
	uint32_t events;
	uint64_t saw_sent;
};

struct end {
	struct slot slots[SLOTS];
	struct side sides[CONNECTIONS];
	struct watch watches[MAX_WATCHES];
	int set, bell; /* the epoll set, and an eventfd in it */
	unsigned next_step;
	_Atomic bool upgrading;
};

typedef char outcome[OUTCOME_SIZE];

/* The memory that the driver shares with one pair of ends. All of an end's state is here, so it survives exec. */
struct board {
	_Atomic uint32_t started, finished; /* scripts; `finished` jumps to ABANDONED on a difference */
	_Atomic uint32_t arrivals, progress[2];
	struct listeners listeners;
	pid_t driver;
	int patience; /* milliseconds */
	bool compare;
	struct script script;
	struct end ends[2];
	outcome seen[MAX_STEPS][2], expected[MAX_STEPS][2];
	struct tally {
		_Atomic uint64_t reads, fast_reads, bytes, fast_bytes, upgrades, hand_backs;
	} tally;
};

#define ABANDONED UINT32_MAX

/* Runs one end until it is killed. `resume` goes on with a script after exec. */
_Noreturn void actor_main(int board_fd, unsigned end, bool resume);
