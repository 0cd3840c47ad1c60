/* Address vectors, and endpoints that talk to several peers. */
#include "tests/system/providers/rig.h"

/* The providers keep calls that libfabric 2 deprecates. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#include <arpa/inet.h>

#define ANY FI_ADDR_UNSPEC

SCENARIO(sources_are_reported_and_receives_directed, EVERYWHERE | RDM | DGRAM)
{
	struct node c;
	fi_addr_t source, of_c;

	rig.hints->caps |= FI_SOURCE | FI_DIRECTED_RECV;
	open_pair();
	open_node(&c);
	open_endpoint(&c, c.info);
	c.peer = introduce(&c, &b.endpoint->fid);
	OK(fi_recv(b.endpoint, NULL, 0, NULL, b.peer, CONTEXT(1)));
	OK(fi_recv(b.endpoint, NULL, 0, NULL, ANY, CONTEXT(2)));
	POST(fi_inject(c.endpoint, NULL, 0, c.peer));
	assert_ptr_equal(next_from(b.queue, &source).op_context, CONTEXT(2));
	assert_int_equal(source, FI_ADDR_NOTAVAIL);
	POST(fi_inject(c.endpoint, NULL, 0, c.peer));
	expect_silence(&b);
	of_c = introduce(&b, &c.endpoint->fid);
	OK(fi_recv(b.endpoint, NULL, 0, NULL, of_c, CONTEXT(3)));
	assert_ptr_equal(next_from(b.queue, &source).op_context, CONTEXT(3));
	assert_int_equal(source, of_c);
	POST(fi_inject(a.endpoint, NULL, 0, a.peer));
	assert_ptr_equal(next_from(b.queue, &source).op_context, CONTEXT(1));
	assert_int_equal(source, b.peer);
	assert_int_equal(fi_recv(b.endpoint, NULL, 0, NULL, 99, NULL), -FI_EINVAL);
	assert_int_equal(fi_inject(b.endpoint, NULL, 0, 99), -FI_EINVAL);
}

SCENARIO(everybody_calls_everybody_and_itself, EVERYWHERE | RDM | DGRAM)
{
	enum { COUNT = 5 };
	struct node *nodes = allocate(COUNT * sizeof(*nodes));
	unsigned value;

	rig.hints->caps |= FI_DIRECTED_RECV;
	for (unsigned i = 0; i < COUNT; i++) {
		open_node(&nodes[i]);
		open_endpoint(&nodes[i], nodes[i].info);
	}
	for (unsigned i = 0; i < COUNT * COUNT; i++) {
		assert_int_equal(introduce(&nodes[i / COUNT], &nodes[i % COUNT].endpoint->fid), i % COUNT);
		POST(fi_inject(nodes[i / COUNT].endpoint, &i, sizeof(i), i % COUNT));
	}
	for (unsigned i = 0; i < COUNT * COUNT; i++) {
		OK(fi_recv(nodes[i % COUNT].endpoint, &value, sizeof(value), NULL, i / COUNT, NULL));
		completion(&nodes[i % COUNT], NULL);
		assert_int_equal(value, i);
	}
}

SCENARIO(a_peer_that_is_gone_is_an_error_until_it_is_back, USUAL | IPV6 | RDM)
{
	struct sockaddr_storage name;
	char byte;

	open_pair();
	exchange(&a, &b);
	name = name_of(&b.endpoint->fid);
	close_now(&b.endpoint->fid);
	/* The first may still go on the old connection; by the second there is none. */
	for (int i = 0; i < 2; i++) {
		POST(fi_read(a.endpoint, &byte, 1, NULL, a.peer, 0, 0, CONTEXT(i)));
		failure(&a, CONTEXT(i), i ? FI_ECONNREFUSED : 0);
	}
	memcpy(b.info->src_addr, &name, b.info->src_addrlen);
	open_endpoint(&b, b.info);
	exchange(&a, &b);
	exchange(&b, &a);
}

static void expect_address(fi_addr_t handle, const char *text)
{
	struct sockaddr_storage address;
	size_t length = sizeof(address), size = 64;
	char printed[64];

	OK(fi_av_lookup(a.vector, handle, &address, &length));
	assert_string_equal(fi_av_straddr(a.vector, &address, printed, &size), text);
	assert_int_equal(size, strlen(text) + 1);
}

SCENARIO(a_vector_inserts_looks_up_and_removes, BOTH | RDM)
{
	struct sockaddr_in addresses[3] = { { AF_INET, htons(1), { htonl(INADDR_LOOPBACK) }, { 0 } } };
	fi_addr_t handles[4];
	size_t length = sizeof(*addresses);
	int errors[3];

	addresses[2] = addresses[0];
	addresses[2].sin_port = htons(2);
	open_node(&a);
	assert_int_equal(fi_av_insert(a.vector, addresses, 3, handles, FI_SYNC_ERR, errors), 2);
	assert_int_equal(handles[1], FI_ADDR_NOTAVAIL);
	assert_true(!errors[0] && errors[1] && !errors[2]);
	expect_address(handles[2], "fi_sockaddr_in://127.0.0.1:2");
	OK(fi_av_remove(a.vector, handles, 1, 0));
	assert_int_equal(fi_av_remove(a.vector, handles, 1, 0), -FI_EINVAL);
	assert_int_equal(fi_av_lookup(a.vector, 0, addresses, &length), -FI_EINVAL);
	assert_int_equal(fi_av_insertsvc(a.vector, "127.0.0.7", "70", handles, 0, NULL), 1);
	expect_address(0, "fi_sockaddr_in://127.0.0.7:70");
	assert_int_equal(fi_av_insertsym(a.vector, "127.0.0.255", 2, "80", 2, handles, 0, NULL), 4);
	expect_address(handles[1], "fi_sockaddr_in://127.0.0.255:81");
	expect_address(handles[2], "fi_sockaddr_in://127.0.1.0:80");
}

SCENARIO(an_asynchronous_vector_reports_to_its_queue, BOTH | RDM)
{
	struct fi_eq_entry entry;
	fi_addr_t handle;
	uint32_t type;

	open_node(&a);
	OK(fi_av_open(a.domain, &(struct fi_av_attr){ .flags = FI_EVENT }, &a.vector, NULL));
	keep(&a.vector->fid);
	assert_int_equal(fi_av_insertsvc(a.vector, "127.0.0.1", "9", &handle, 0, NULL), -FI_ENOEQ);
	OK(fi_av_bind(a.vector, &a.events->fid, 0));
	OK(fi_av_insertsvc(a.vector, "127.0.0.1", "9", &handle, 0, CONTEXT(1)));
	assert_int_equal(fi_eq_read(a.events, &type, &entry, sizeof(entry), 0), sizeof(entry));
	assert_int_equal(type, FI_AV_COMPLETE);
	assert_ptr_equal(entry.context, CONTEXT(1));
	assert_int_equal(entry.data, 1);
	expect_address(handle, "fi_sockaddr_in://127.0.0.1:9");
}
