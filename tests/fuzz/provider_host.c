#include "tests/fuzz/provider_host.h"

#include <sys/random.h>

enum { SIZE = 1000, OPEN_KEY = 1, READ_ONLY_KEY = 2, FILL = 0x5a };

const union inet_address host_address = { .foreign = { AF_FOREIGN, 1, { 1 } } };
const union inet_address host_peer = { .foreign = { AF_FOREIGN, 1, { 2 } } };

static uint8_t identifiers;

/* The identifiers are 1, 2, 3 and so on, so that an input can name them and a finding repeats. */
ssize_t getrandom(void *buffer, size_t length, unsigned flags)
{
	uint64_t value = ++identifiers;

	(void)flags;
	fuzz_check(length == sizeof(value));
	memcpy(buffer, &value, length);
	return length;
}

static void open_endpoint(struct host *host, struct fi_info *info)
{
	bool connected = info->ep_attr->type == FI_EP_MSG;

	fuzz_check(!fi_endpoint(host->domain, info, &host->endpoint, NULL));
	fuzz_check(!fi_ep_bind(host->endpoint, &host->queue->fid, FI_TRANSMIT | FI_RECV));
	fuzz_check(!fi_ep_bind(host->endpoint, connected ? &host->events->fid : &host->vector->fid, 0));
	fuzz_check(!fi_enable(host->endpoint));
}

/* Each buffer is an allocation of its own, so that a sanitizer guards its ends. */
static void open_memory(struct host *host)
{
	host->open_memory = calloc(1, SIZE);
	host->read_only_memory = malloc(SIZE);
	host->buffer = calloc(1, SIZE);
	fuzz_check(host->open_memory && host->read_only_memory && host->buffer);
	memset(host->read_only_memory, FILL, SIZE);
	fuzz_check(!fi_mr_reg(host->domain, host->open_memory, SIZE, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, OPEN_KEY, 0,
			      &host->regions[0], NULL));
	fuzz_check(!fi_mr_reg(host->domain, host->read_only_memory, SIZE, FI_REMOTE_READ, 0, READ_ONLY_KEY, 0,
			      &host->regions[1], NULL));
}

void host_open(struct host *host, const struct provider_transport *transport, enum fi_ep_type type)
{
	struct fi_info *info = fi_allocinfo();

	identifiers = 0;
	*host = (struct host){ .info = info };
	info->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SOURCE;
	info->ep_attr->type = type;
	info->rx_attr->total_buffered_recv = 2 * SIZE;
	info->src_addrlen = sizeof(host_address);
	info->src_addr = malloc(sizeof(host_address));
	fuzz_check(info->src_addr);
	memcpy(info->src_addr, &host_address, sizeof(host_address));
	fuzz_check(!provider_open_fabric(transport, info->fabric_attr, &host->fabric, NULL));
	fuzz_check(!fi_domain(host->fabric, info, &host->domain, NULL));
	fuzz_check(!fi_eq_open(host->fabric, &(struct fi_eq_attr){ 0 }, &host->events, NULL));
	fuzz_check(!fi_cq_open(host->domain, &(struct fi_cq_attr){ .size = 4 }, &host->queue, NULL));
	fuzz_check(!fi_av_open(host->domain, &(struct fi_av_attr){ 0 }, &host->vector, NULL));
	fuzz_check(fi_av_insert(host->vector, &host_peer, 1, NULL, 0, NULL) == 1);
	open_memory(host);
	if (type != FI_EP_MSG) {
		open_endpoint(host, info);
		return;
	}
	fuzz_check(!fi_passive_ep(host->fabric, info, &host->passive, NULL));
	fuzz_check(!fi_pep_bind(host->passive, &host->events->fid, 0));
	fuzz_check(!fi_listen(host->passive));
}

static void read_queues(struct host *host)
{
	struct fi_cq_err_entry error = { 0 };
	struct fi_cq_entry entries[8];
	struct fi_eq_cm_entry event;
	uint32_t type;

	if (fi_cq_read(host->queue, entries, 8) == -FI_EAVAIL)
		fi_cq_readerr(host->queue, &error, 0);
	if (fi_eq_read(host->events, &type, &event, sizeof(event), 0) <= 0 || type != FI_CONNREQ)
		return;
	if (host->endpoint) {
		fuzz_check(!fi_reject(host->passive, event.info->handle, "full", 4));
	} else {
		open_endpoint(host, event.info);
		fuzz_check(!fi_accept(host->endpoint, NULL, 0));
	}
	fi_freeinfo(event.info);
}

static void receive(struct host *host, size_t length, uint64_t flags)
{
	struct iovec part = { host->buffer + SIZE - length, length };

	if (flags & FI_MULTI_RECV)
		fi_recvmsg(host->endpoint, &(struct fi_msg){ &part, NULL, 1, FI_ADDR_UNSPEC, host, 0 }, flags);
	else
		fi_trecvmsg(host->endpoint, &(struct fi_msg_tagged){ &part, NULL, 1, FI_ADDR_UNSPEC, 0, 1, host, 0 },
			    flags);
}

static void close_object(void *object)
{
	fuzz_check(!object || !fi_close(object));
}

void host_act(struct host *host, uint8_t choice)
{
	static const uint64_t receive_flags[] = { 0, FI_MULTI_RECV, FI_PEEK | FI_CLAIM, FI_PEEK | FI_DISCARD,
						  FI_CLAIM };
	size_t length = choice / 16 * 64;
	unsigned action = host->endpoint ? choice % 16 : 0;

	if (action >= 1 && action <= 5) {
		receive(host, length, receive_flags[action - 1]);
	} else if (action == 6) {
		fi_cancel(&host->endpoint->fid, host);
	} else if (action == 7) {
		fi_send(host->endpoint, host->buffer, length, NULL, 0, NULL);
	} else if (action == 8) {
		fi_read(host->endpoint, host->buffer + SIZE - length, length, NULL, 0, 0, 0, NULL);
	} else if (action == 9) {
		fi_write(host->endpoint, host->buffer, length, NULL, 0, 0, 0, NULL);
	} else if (action == 10) {
		fi_fetch_atomic(host->endpoint, host->buffer, 1, NULL, host->buffer, NULL, 0, 0, 0, FI_UINT64, FI_SUM,
				NULL);
	} else if (action == 11) {
		close_object(host->regions[0]);
		host->regions[0] = NULL;
		free(host->open_memory);
		host->open_memory = NULL;
	} else if (action == 12) {
		fi_shutdown(host->endpoint, 0);
	} else {
		read_queues(host);
	}
}

void host_close(struct host *host)
{
	void *objects[] = { host->endpoint, host->passive, host->regions[0], host->regions[1], host->vector,
			    host->queue,    host->events,  host->domain,     host->fabric };

	for (size_t i = 0; i < sizeof(objects) / sizeof(*objects); i++)
		close_object(objects[i]);
	for (size_t i = 0; i < SIZE; i++)
		fuzz_check(host->read_only_memory[i] == FILL);
	fi_freeinfo(host->info);
	free(host->open_memory);
	free(host->read_only_memory);
	free(host->buffer);
}
