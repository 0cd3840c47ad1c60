/* The fabsock_rstream provider, through libfabric's own API. Usage: provider_test [CORE [ADDRESS]] */
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include "tests/lib/unit.h"

enum { PATIENCE = 60000, WINDOW = 256 << 10, BULK = 8 << 20 };

#define assert_ok(call) assert_int_equal(call, 0)

static const char *core = "tcp", *host = "127.0.0.1";
static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_eq *server_events, *client_events;
static struct fid_pep *listener;
static struct fid_ep *client, *server;
static struct sockaddr_storage name;

static int ask(uint64_t capabilities, enum fi_ep_type type, const char *fabric_name, struct fi_info **result)
{
	struct fi_info *hints = fi_allocinfo();

	hints->caps = capabilities;
	hints->ep_attr->type = type;
	hints->fabric_attr->prov_name = strdup("fabsock_rstream");
	hints->fabric_attr->name = strdup(fabric_name);

	int error = fi_getinfo(FI_VERSION(1, 17), host, NULL, FI_SOURCE, hints, result);

	fi_freeinfo(hints);
	return error;
}

static struct fi_info *expect_event(struct fid_eq *queue, uint32_t expected, struct fid *fid)
{
	struct fi_eq_cm_entry entry;
	uint32_t kind;

	assert_int_equal(fi_eq_sread(queue, &kind, &entry, sizeof entry, PATIENCE, 0), sizeof entry);
	assert_int_equal(kind, expected);
	assert_ptr_equal(entry.fid, fid);
	return entry.info;
}

static struct fid_ep *open_endpoint(struct fi_info *description, struct fid_eq *queue)
{
	struct fid_ep *endpoint;

	assert_ok(fi_endpoint(domain, description, &endpoint, NULL));
	assert_ok(fi_ep_bind(endpoint, &queue->fid, 0));
	assert_ok(fi_enable(endpoint));
	return endpoint;
}

static struct fi_info *request_connection(void)
{
	client = open_endpoint(info, client_events);
	assert_ok(fi_connect(client, &name, NULL, 0));
	return expect_event(server_events, FI_CONNREQ, &listener->fid);
}

static void connect_pair(void)
{
	struct fi_info *request = request_connection();

	server = open_endpoint(request, server_events);
	fi_freeinfo(request);
	assert_ok(fi_accept(server, NULL, 0));
	expect_event(client_events, FI_CONNECTED, &client->fid);
	expect_event(server_events, FI_CONNECTED, &server->fid);
}

static int set_up(void **state)
{
	struct fi_eq_attr attributes = { .wait_obj = FI_WAIT_FD };

	(void)state;
	client = server = NULL;
	return ask(FI_MSG, FI_EP_SOCK_STREAM, core, &info) || fi_fabric(info->fabric_attr, &fabric, NULL) ||
	       fi_domain(fabric, info, &domain, NULL) || fi_eq_open(fabric, &attributes, &server_events, NULL) ||
	       fi_eq_open(fabric, &attributes, &client_events, NULL) || fi_passive_ep(fabric, info, &listener, NULL) ||
	       fi_pep_bind(listener, &server_events->fid, 0) || fi_listen(listener) ||
	       fi_getname(&listener->fid, &name, &(size_t){ sizeof name });
}

static int tear_down(void **state)
{
	(void)state;
	fi_freeinfo(info);
	return (client && fi_close(&client->fid)) || (server && fi_close(&server->fid)) ||
	       (listener && fi_close(&listener->fid)) || fi_close(&client_events->fid) ||
	       fi_close(&server_events->fid) || fi_close(&domain->fid) || fi_close(&fabric->fid);
}

/* False if the descriptor stays silent. */
static bool wait_for(struct fid_ep *endpoint, int milliseconds)
{
	struct pollfd wait = { .events = POLLIN };

	if (fi_control(&endpoint->fid, FI_GETWAIT, &wait.fd))
		return false;
	return fi_trywait(fabric, &(struct fid *){ &endpoint->fid }, 1) == -FI_EAGAIN ||
	       poll(&wait, 1, milliseconds) > 0;
}

static ssize_t receive(struct fid_ep *endpoint, void *buffer, size_t length, uint64_t flags)
{
	struct fi_msg message = { .msg_iov = &(struct iovec){ buffer, length }, .iov_count = 1 };
	ssize_t result;

	while ((result = fi_recvmsg(endpoint, &message, flags)) == -FI_EAGAIN)
		assert_true(wait_for(endpoint, PATIENCE));
	return result;
}

#define PROVIDER_TEST(name) TEST_WITH(name, set_up, tear_down)

PROVIDER_TEST(bytes_are_a_stream_that_can_be_peeked_at)
{
	struct iovec pieces[] = { { "hel", 3 }, { NULL, 0 }, { "lo", 2 } };
	struct sockaddr_storage peer;
	size_t length = sizeof peer;
	char text[8] = "";

	connect_pair();
	assert_ok(fi_getpeer(client, &peer, &length));
	assert_memory_equal(&peer, &name, length);
	assert_int_equal(fi_recv(server, text, sizeof text, NULL, 0, NULL), -FI_EAGAIN);
	assert_int_equal(fi_sendv(client, pieces, NULL, 3, 0, NULL), 5);
	assert_int_equal(receive(server, text, sizeof text, FI_PEEK), 5);
	assert_string_equal(text, "hello");
	assert_int_equal(receive(server, text, 2, 0), 2);
	assert_int_equal(receive(server, text, sizeof text, 0), 3);
	assert_memory_equal(text, "llo", 3);
	assert_int_equal(fi_inject(server, "back", 4, 0), 4);
	assert_int_equal(receive(client, text, sizeof text, 0), 4);
}

PROVIDER_TEST(a_full_window_holds_the_sender_until_it_is_read)
{
	static char bytes[WINDOW + 1];

	connect_pair();
	assert_int_equal(fi_send(client, bytes, WINDOW - 1, NULL, 0, NULL), WINDOW - 1);
	assert_int_equal(fi_sendmsg(client, &(struct fi_msg){ 0 }, FI_PEEK), 1);
	assert_int_equal(fi_inject(client, bytes, 2, 0), -FI_EAGAIN);
	assert_int_equal(fi_send(client, bytes, 2, NULL, 0, NULL), 1);
	assert_int_equal(fi_send(client, bytes, 1, NULL, 0, NULL), -FI_EAGAIN);
	for (int wakes = 0; wait_for(client, 100); wakes++)
		assert_true(wakes < 1000000);
	for (size_t got = 0; got < WINDOW;)
		got += receive(server, bytes, sizeof bytes, 0);
	while (fi_send(client, bytes, 1, NULL, 0, NULL) == -FI_EAGAIN)
		assert_true(wait_for(client, PATIENCE));
}

static void *send_bulk_and_close(void *bytes)
{
	unsigned seed = 1;

	for (size_t sent = 0; sent < BULK;) {
		size_t piece = 1 + rand_r(&seed) % (1 << rand_r(&seed) % 19);
		ssize_t result =
			fi_send(client, (char *)bytes + sent, piece < BULK - sent ? piece : BULK - sent, NULL, 0, NULL);

		if (result > 0)
			sent += result;
		else if (result != -FI_EAGAIN || !wait_for(client, PATIENCE))
			break;
	}
	fi_close(&client->fid);
	client = NULL;
	return NULL;
}

PROVIDER_TEST(closing_delivers_everything_and_then_the_end)
{
	static uint8_t sent[BULK], received[BULK + 1];
	size_t total = 0;
	pthread_t sender;
	ssize_t result;

	for (size_t i = 0; i < BULK; i++)
		sent[i] = i + i / 251;
	connect_pair();
	pthread_create(&sender, NULL, send_bulk_and_close, sent);
	while ((result = receive(server, received + total, sizeof received - total, 0)) > 0)
		total += result;
	pthread_join(sender, NULL);
	assert_int_equal(result, 0);
	assert_int_equal(total, BULK);
	assert_ok(memcmp(sent, received, BULK));
	expect_event(server_events, FI_SHUTDOWN, &server->fid);
}

PROVIDER_TEST(shutdown_follows_the_bytes_that_wait_for_credits)
{
	char bytes[1000];

	connect_pair();
	assert_ok(fi_close(&listener->fid));
	listener = NULL;
	for (size_t i = 0; i < sizeof bytes; i++)
		assert_int_equal(fi_send(server, "x", 1, NULL, 0, NULL), 1);
	assert_ok(fi_shutdown(server, 0));
	assert_int_equal(fi_send(server, "x", 1, NULL, 0, NULL), -FI_ESHUTDOWN);
	expect_event(server_events, FI_SHUTDOWN, &server->fid);
	expect_event(client_events, FI_SHUTDOWN, &client->fid);
	assert_int_equal(receive(client, bytes, sizeof bytes, 0), sizeof bytes);
	assert_int_equal(receive(client, bytes, sizeof bytes, 0), 0);
}

PROVIDER_TEST(a_rejected_request_is_an_error_event)
{
	struct fi_info *request = request_connection();
	struct fi_eq_err_entry error = { 0 };
	struct fi_eq_cm_entry entry;
	uint32_t kind;

	assert_ok(fi_reject(listener, request->handle, NULL, 0));
	assert_int_equal(fi_reject(listener, request->handle, NULL, 0), -FI_EINVAL);
	fi_freeinfo(request);
	assert_int_equal(fi_eq_sread(client_events, &kind, &entry, sizeof entry, PATIENCE, 0), -FI_EAVAIL);
	assert_int_equal(fi_eq_readerr(client_events, &error, 0), sizeof error);
	assert_ptr_equal(error.fid, &client->fid);
	assert_int_equal(error.err, FI_ECONNREFUSED);
	assert_int_equal(fi_recv(client, &kind, 1, NULL, 0, NULL), -FI_ECONNRESET);
}

PROVIDER_TEST(what_is_not_offered_is_refused)
{
	struct fi_info *other;
	struct fid_cq *queue;

	assert_int_equal(ask(FI_RMA, FI_EP_SOCK_STREAM, core, &other), -FI_ENODATA);
	assert_int_equal(ask(FI_MSG, FI_EP_RDM, core, &other), -FI_ENODATA);
	assert_int_equal(ask(FI_MSG, FI_EP_SOCK_STREAM, "absent", &other), -FI_ENODATA);
	assert_int_equal(fi_cq_open(domain, &(struct fi_cq_attr){ 0 }, &queue, NULL), -FI_ENOSYS);
	client = open_endpoint(info, client_events);
	assert_int_equal(fi_send(client, "x", 1, NULL, 0, NULL), -FI_ENOTCONN);
	assert_int_equal(fi_accept(client, NULL, 0), -FI_EOPBADSTATE);
	assert_int_equal(fi_close(&domain->fid), -FI_EBUSY);
	assert_int_equal(fi_close(&client_events->fid), -FI_EBUSY);
}

int main(int count, char **arguments)
{
	core = count > 1 ? arguments[1] : core;
	host = count > 2 ? arguments[2] : host;
	return unit_run(core, NULL, NULL);
}
