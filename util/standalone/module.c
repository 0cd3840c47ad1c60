/* Stands in for what a provider imports from libfabric, and for the functions of libc that a guest must not call. */
#include "util/standalone.h"

#include "util/api/info.h"
#include "util/api/provider.h"
#include "util/standalone/allocator.h"

#include <errno.h>
#include <ifaddrs.h>
#include <rdma/providers/fi_log.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* One block, but for the names and addresses, which its holder may replace. */
struct whole_info {
	struct fi_info info;
	struct fi_tx_attr transmit;
	struct fi_rx_attr receive;
	struct fi_ep_attr endpoint;
	struct fi_domain_attr domain;
	struct fi_fabric_attr fabric;
};

static const struct standalone_host *host;

static struct fi_info *new_info(void)
{
	struct whole_info *whole = calloc(1, sizeof(*whole));

	if (!whole)
		return NULL;
	whole->info = (struct fi_info){ .tx_attr = &whole->transmit,
					.rx_attr = &whole->receive,
					.ep_attr = &whole->endpoint,
					.domain_attr = &whole->domain,
					.fabric_attr = &whole->fabric };
	return &whole->info;
}

struct fi_info *fi_dupinfo(const struct fi_info *info)
{
	union inet_address source = { .foreign = { 0 } }, destination = source;

	if (!info)
		return new_info();
	return info_copy(info, address_import(&source, info->src_addr, info->src_addrlen) ? &source : NULL,
			 address_import(&destination, info->dest_addr, info->dest_addrlen) ? &destination : NULL);
}

void fi_freeinfo(struct fi_info *info)
{
	for (struct fi_info *next; info; info = next) {
		next = info->next;
		free(info->src_addr);
		free(info->dest_addr);
		free(info->domain_attr->name);
		free(info->fabric_attr->name);
		free(info->fabric_attr->prov_name);
		free(info);
	}
}

uint32_t fi_version(void)
{
	return FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION);
}

/* strerror allocates as it translates. */
const char *fi_strerror(int errnum)
{
#if __GLIBC_PREREQ(2, 32)
	return strerrordesc_np(abs(errnum)) ?: "an error of the fabric";
#else
	return errnum ? "an error" : "no error";
#endif
}

int fi_log_enabled(const struct fi_provider *prov, enum fi_log_level level, enum fi_log_subsys subsys)
{
	(void)prov, (void)subsys;
	return level == FI_LOG_WARN;
}

void fi_log(const struct fi_provider *prov, enum fi_log_level level, enum fi_log_subsys subsys, const char *func,
	    int line, const char *fmt, ...)
{
	char text[200];
	va_list arguments;

	(void)prov, (void)level, (void)subsys, (void)func, (void)line;
	va_start(arguments, fmt);
	vsnprintf(text, sizeof(text), fmt, arguments);
	va_end(arguments);
	text[strcspn(text, "\n")] = '\0';
	host->warn(text);
}

/* No parameter is ever defined, so the provider reads its variables itself. */
int fi_param_define(const struct fi_provider *provider, const char *param_name, enum fi_param_type type,
		    const char *help_string_fmt, ...)
{
	(void)provider, (void)param_name, (void)type, (void)help_string_fmt;
	return -FI_ENOSYS;
}

int fi_param_get(struct fi_provider *provider, const char *param_name, void *value)
{
	(void)provider, (void)param_name, (void)value;
	return -FI_ENOENT;
}

/* There is no other provider to run over. */
int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
	       struct fi_info **info)
{
	(void)version, (void)node, (void)service, (void)flags, (void)hints;
	*info = NULL;
	return -FI_ENODATA;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
	(void)attr, (void)fabric, (void)context;
	return -FI_ENODEV;
}

char *getenv(const char *name)
{
	return strcmp(name, "FI_FABSOCK_DONTFORK") ? host->getenv(name) : "1";
}

/* libc's needs AF_NETLINK and allocates. The host names its address. */
int getifaddrs(struct ifaddrs **ifap)
{
	*ifap = NULL;
	errno = ENOSYS;
	return -1;
}

static struct fi_provider *start(const struct standalone_host *given)
{
	host = given;
	return fi_prov_ini();
}

__attribute__((visibility("default"))) const struct standalone fabsock_standalone = {
	start, fi_dupinfo, fi_freeinfo, calloc, free, allocator_forget,
};
