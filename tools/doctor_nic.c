#include "tools/doctor_nic.h"

#include <glob.h>
#include <unistd.h>

#include "rstream/base/common.h"

/* udev renames RDMA devices, so they are told by their drivers. */
static const struct nic_kind kinds[] = {
	{ "EFA", "efa", "/sys/bus/pci/drivers/efa/*/infiniband/*", "/dev/infiniband/uverbs*",
	  "the libfabric of AWS's EFA installer",
	  "both hosts in one availability zone, and in a security group that allows all traffic from and to itself" },
	{ "Slingshot", "cxi", "/sys/class/cxi/*", "/dev/cxi[0-9]*", "a libfabric that was built with cxi",
	  "a CXI service for each end, with the same VNI; the job launcher usually grants them" },
	{ "Omni-Path", "opx", "/sys/bus/pci/drivers/hfi1/*/infiniband/*", "/dev/hfi1_*",
	  "a libfabric that was built with opx",
	  "the same FI_OPX_UUID at both ends; where IPoIB is up, hardware takes verbs, and ofi:opx takes this" },
};

static bool any_allows(const char *pattern, int mode)
{
	glob_t found;
	bool allows = false;

	if (glob(pattern, 0, NULL, &found))
		return false;
	for (size_t i = 0; i < found.gl_pathc; i++)
		allows |= !access(found.gl_pathv[i], mode);
	globfree(&found);
	return allows;
}

const struct nic_kind *doctor_find_nic(void)
{
	for (size_t i = 0; i < ARRAY_LENGTH(kinds); i++)
		if (any_allows(kinds[i].devices, F_OK))
			return &kinds[i];
	return NULL;
}

const char *doctor_closed_file(const struct nic_kind *nic)
{
	return any_allows(nic->files, R_OK | W_OK) ? NULL : nic->files;
}
