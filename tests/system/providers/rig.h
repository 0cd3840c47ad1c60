/* What the provider suite's cases share: nodes on loopback, each with a fabric of its own, driven from one thread. */
#pragma once

#include "tests/lib/lib.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>
#include <netinet/in.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <rdma/fi_trigger.h>

#define API FI_VERSION(1, 17)
#define PATIENCE_MS 60000
#define CONTEXT(number) ((void *)(contexts + (number)))
#define OK(call) assert_int_equal((call), 0)
/* Repeats a call for as long as it says to try again. */
#define POST(call)                                                                                                     \
	do {                                                                                                           \
		ssize_t posted;                                                                                        \
		for (struct deadline limit = deadline_start(); (posted = (call)) == -FI_EAGAIN;)                       \
			pump_until(&limit);                                                                            \
		OK(posted);                                                                                            \
	} while (0)
#define AWAIT(condition)                                                                                               \
	for (struct deadline limit = deadline_start(); !(condition);)                                                  \
	pump_until(&limit)

/* The configurations that a case can run in. */
enum {
	SOCKETS = 1,
	RXD = 2,
	LOSSY = 4, /* rxd with loss, duplication and reordering */
	CARRIED = 8, /* rxd over other providers */
	IPV6 = 16, /* both providers */
	UD = 256, /* rxd over verbs, in the RDMA guest only */
	BOTH = SOCKETS | RXD,
	USUAL = BOTH | LOSSY,
	EVERYWHERE = USUAL | CARRIED | IPV6 | UD,
	/* The endpoint types; a case runs once with each that it names. */
	MSG = 32,
	RDM = 64,
	DGRAM = 128,
	RELIABLE = MSG | RDM,
};

struct scenario {
	const char *name;
	void (*run)(void);
	unsigned where;
	struct scenario *next;
};

void scenario_add(struct scenario *scenario);

#define SCENARIO(name, where)                                                                                          \
	static void name(void);                                                                                        \
	__attribute__((constructor)) static void add_##name(void)                                                      \
	{                                                                                                              \
		static struct scenario scenario = { #name, name, where, NULL };                                        \
		scenario_add(&scenario);                                                                               \
	}                                                                                                              \
	static void name(void)

struct node {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_eq *events;
	struct fid_cq *queue;
	struct fid_av *vector;
	struct fid_pep *listener;
	struct fid_ep *endpoint;
	fi_addr_t peer;
};

/* A case may change these before it opens a node. */
struct rig {
	const char *provider, *host;
	enum fi_ep_type type;
	struct fi_info *hints;
	struct fi_cq_attr queue_attr;
	uint64_t bind_flags;
	void (*before_enable)(struct node *node);
};

struct connection_event {
	uint32_t type;
	size_t length; /* of the data */
	struct fid *fid;
	struct fi_info *info;
	uint8_t data[512];
};

struct deadline {
	uint64_t start;
};

extern struct rig rig;
extern struct node a, b; /* a calls b */
extern char contexts[4096];

void rig_start(void);
void rig_stop(void);

/* rig_stop closes what is kept, last first. */
void keep(struct fid *fid);
void close_now(struct fid *fid);
/* Zeroed memory that lasts until the case ends. */
void *allocate(size_t size);
uint8_t *pattern(size_t size, unsigned seed);

uint64_t now_ms(void);
struct deadline deadline_start(void);
/* Drives progress on every node, and fails the case after the deadline. */
void pump_until(const struct deadline *deadline);
/* Gives something that should not happen the time to. */
void pump_for(unsigned milliseconds);

/* Opens everything but the endpoint. */
void open_node(struct node *node);
struct fid_ep *open_endpoint(struct node *node, struct fi_info *info);
struct fid_cq *open_queue(struct node *node);
struct fid_cntr *open_counter(struct node *node);
struct fid_mr *open_region(struct node *node, void *memory, size_t size, uint64_t access, uint64_t key);
struct sockaddr_storage name_of(struct fid *fid);
fi_addr_t introduce(struct node *node, struct fid *other);
void open_listener(struct node *node);
/* Gives both nodes a new endpoint, connected or introduced to each other. */
void join(struct node *caller, struct node *callee);
void open_pair(void);

struct connection_event next_event(struct node *node, uint32_t type);
struct fi_eq_err_entry next_event_error(struct node *node);
struct fi_cq_tagged_entry next_from(struct fid_cq *queue, fi_addr_t *source);
/* Checks the context of the next completion. */
struct fi_cq_tagged_entry completion(struct node *node, void *context);
struct fi_cq_err_entry failure(struct node *node, void *context, int error);
void expect_silence(struct node *node);
/* Sends a message and checks that it arrives. */
void exchange(struct node *from, struct node *to);

/* wire.c stands between fabsock_rxd and the kernel. */
enum wire_mode { WIRE_CLEAN, WIRE_LOSSY, WIRE_RECORDING, WIRE_CUT };
void wire_set(enum wire_mode mode);
/* Sends every recorded packet again, from another socket, and returns how many there were. */
unsigned wire_replay(void);
unsigned wire_dropped(void);
size_t wire_largest_packet(void);
