/* fi_getinfo, and the lifetime of objects. */
#include "tests/system/providers/rig.h"

#include <dlfcn.h>
#include <rdma/providers/fi_prov.h>

static int ask(void)
{
	struct fi_info *info = NULL;
	int error = fi_getinfo(API, rig.host, NULL, FI_SOURCE, rig.hints, &info);

	fi_freeinfo(info);
	return error;
}

#define REFUSED_WITH(field, value)                                                                                     \
	do {                                                                                                           \
		__typeof__(rig.hints->field) before = rig.hints->field;                                                \
		rig.hints->field = (value);                                                                            \
		assert_int_equal(ask(), -FI_ENODATA);                                                                  \
		rig.hints->field = before;                                                                             \
	} while (0)

SCENARIO(hints_that_cannot_be_met_find_nothing, BOTH | RELIABLE | DGRAM)
{
	REFUSED_WITH(caps, FI_MSG | FI_MULTICAST);
	REFUSED_WITH(caps, FI_MSG | FI_HMEM);
	REFUSED_WITH(caps, FI_COLLECTIVE);
	REFUSED_WITH(addr_format, FI_SOCKADDR_IN6);
	REFUSED_WITH(addr_format, FI_ADDR_STR);
	REFUSED_WITH(tx_attr->inject_size, 257);
	REFUSED_WITH(tx_attr->iov_limit, 5);
	REFUSED_WITH(tx_attr->op_flags, FI_MATCH_COMPLETE);
	REFUSED_WITH(rx_attr->size, 1 << 20);
	REFUSED_WITH(ep_attr->type, FI_EP_SOCK_STREAM);
	REFUSED_WITH(ep_attr->protocol, FI_PROTO_IWARP);
	REFUSED_WITH(domain_attr->cq_data_size, 16);
	REFUSED_WITH(domain_attr->name, "no-such-interface");
	OK(ask());
}

SCENARIO(rxd_does_not_offer_what_only_sockets_has, RXD | RDM)
{
	struct fid_ep *endpoint;

	REFUSED_WITH(ep_attr->type, FI_EP_DGRAM);
	REFUSED_WITH(caps, FI_MSG | FI_TRIGGER);
	REFUSED_WITH(caps, FI_MSG | FI_SHARED_AV);
	REFUSED_WITH(ep_attr->rx_ctx_cnt, 2);
	REFUSED_WITH(ep_attr->tx_ctx_cnt, FI_SHARED_CONTEXT);
	open_node(&a);
	assert_int_equal(fi_scalable_ep(a.domain, a.info, &endpoint, NULL), -FI_ENOSYS);
	assert_int_equal(fi_srx_context(a.domain, a.info->rx_attr, &endpoint, NULL), -FI_ENOSYS);
}

SCENARIO(only_the_capabilities_asked_for_are_given, BOTH | RDM)
{
	char byte;

	rig.hints->caps = FI_TAGGED | FI_RECV;
	open_pair();
	assert_int_equal(a.info->caps & (FI_MSG | FI_TAGGED | FI_RMA | FI_SEND | FI_RECV | FI_DIRECTED_RECV),
			 FI_TAGGED | FI_RECV);
	assert_int_equal(fi_tinject(a.endpoint, "x", 1, a.peer, 0), -FI_EOPNOTSUPP);
	assert_int_equal(fi_recv(a.endpoint, &byte, 1, NULL, FI_ADDR_UNSPEC, NULL), -FI_EOPNOTSUPP);
}

SCENARIO(a_destination_gets_the_source_that_reaches_it, BOTH | IPV6 | MSG)
{
	struct fi_info *info;

	OK(fi_getinfo(API, rig.host, "4711", 0, rig.hints, &info));
	assert_int_equal(info->addr_format, strchr(rig.host, ':') ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN);
	assert_int_equal(ntohs(((struct sockaddr_in *)info->dest_addr)->sin_port), 4711);
	assert_int_equal(info->src_addrlen, info->dest_addrlen);
	assert_string_equal(info->domain_attr->name, "lo");
	assert_int_equal(info->domain_attr->data_progress, FI_PROGRESS_MANUAL);
	fi_freeinfo(info);
}

SCENARIO(bad_settings_find_nothing, RXD | MSG)
{
	static const char *const values[] = { "0", "4097", "ten", "12x", "-1" };

	for (size_t i = 0; i < sizeof(values) / sizeof(*values); i++) {
		setenv("FI_FABSOCK_RXD_WINDOW", values[i], 1);
		assert_int_equal(ask(), -FI_ENODATA);
	}
	setenv("FI_FABSOCK_RXD_WINDOW", "1", 1);
	OK(ask());
	setenv("FI_FABSOCK_RXD_CARRIER", "fabsock_rxd", 1);
	assert_int_equal(ask(), -FI_ENODATA);
}

SCENARIO(objects_in_use_do_not_close, BOTH | RELIABLE | DGRAM)
{
	open_pair();
	assert_int_equal(fi_close(&a.queue->fid), -FI_EBUSY);
	assert_int_equal(fi_close(rig.type == FI_EP_MSG ? &a.events->fid : &a.vector->fid), -FI_EBUSY);
	assert_int_equal(fi_close(&a.domain->fid), -FI_EBUSY);
	assert_int_equal(fi_close(&a.fabric->fid), -FI_EBUSY);
	exchange(&a, &b);
}

static unsigned count_inheritable(void)
{
	unsigned count = 0;

	for (int fd = 0; fd < 1024; fd++)
		count += fcntl(fd, F_GETFD) == 0;
	return count;
}

SCENARIO(it_leaves_no_trace_in_the_process, BOTH | RELIABLE | DGRAM)
{
	unsigned descriptors, threads, inheritable;
	int fd;

	OK(ask());
	descriptors = count_entries("/proc/self/fd");
	threads = count_entries("/proc/self/task");
	inheritable = count_inheritable();
	open_pair();
	exchange(&a, &b);
	OK(fi_control(&a.queue->fid, FI_GETWAIT, &fd));
	assert_int_equal(count_inheritable(), inheritable);
	assert_in_range(count_entries("/proc/self/task"), 1, threads);
	rig_stop();
	rig_start();
	assert_int_equal(count_entries("/proc/self/fd"), descriptors);
}

SCENARIO(rxd_connections_share_their_sockets, RXD | MSG)
{
	unsigned descriptors;

	open_pair();
	descriptors = count_entries("/proc/self/fd");
	for (int i = 0; i < 1000; i++)
		join(&a, &b);
	assert_int_equal(count_entries("/proc/self/fd"), descriptors);
	exchange(&b, &a);
}

SCENARIO(the_plug_in_can_be_called_directly, BOTH | MSG)
{
	struct fi_provider *(*initialise)(void);
	struct fid_fabric *fabric;
	struct fi_info *info;
	char name[NAME_MAX];
	void *library;

	OK(ask());
	snprintf(name, sizeof(name), "lib%s-fi.so", rig.provider);
	library = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
	assert_non_null(library);
	*(void **)&initialise = dlsym(library, "fi_prov_ini");
	OK(initialise()->getinfo(API, rig.host, NULL, FI_SOURCE, rig.hints, &info));
	OK(initialise()->fabric(info->fabric_attr, &fabric, NULL));
	assert_int_equal(fabric->api_version, API);
	OK(fi_close(&fabric->fid));
	fi_freeinfo(info);
	dlclose(library);
}
