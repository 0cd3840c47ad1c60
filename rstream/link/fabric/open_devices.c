#include "rstream/link/fabric/open_devices.h"

#include <dlfcn.h>

#include "rstream/base/common.h"
#include "rstream/base/musl.h"

/* Any beyond these stay open for good. */
static void *_Atomic devices[64];

void open_devices_note(void *before, void *after)
{
	for (size_t i = 0; i < ARRAY_LENGTH(devices); i++)
		if (atomic_compare_exchange_strong(&devices[i], &(void *){ before }, after))
			return;
}

void open_devices_close(void)
{
	void *verbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
	int (*close_device)(void *) = verbs ? dlvsym(verbs, "ibv_close_device", "IBVERBS_1.1") : NULL;

	for (size_t i = 0; i < ARRAY_LENGTH(devices); i++) {
		void *device = atomic_exchange(&devices[i], NULL);

		if (device && close_device)
			close_device(device);
	}
	if (verbs)
		dlclose(verbs);
}

void open_devices_forget(void)
{
	for (size_t i = 0; i < ARRAY_LENGTH(devices); i++)
		devices[i] = NULL;
}
