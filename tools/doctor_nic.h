/* What doctor knows of NICs whose providers have only FI_EP_RDM, and for which the advice about verbs is of no use. */
#pragma once

struct nic_kind {
	const char *name, *provider;
	const char *devices, *files; /* patterns in /sys and /dev */
	const char *libfabric; /* which one has the provider */
	const char *network; /* what two hosts need, which doctor cannot check */
};

/* The kind that this host has, or NULL. */
const struct nic_kind *doctor_find_nic(void);
/* NULL if this process may open one of its device files, and else their pattern. */
const char *doctor_closed_file(const struct nic_kind *nic);
