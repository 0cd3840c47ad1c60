/* The RDMA devices that libfabric and its libraries have open. librdmacm does not close its own when it is unloaded. */
#pragma once

/* An open is (NULL, device), and a close is (device, NULL). */
void open_devices_note(void *before, void *after);
/* Once their users are unloaded. The removal of a software device waits for this. */
void open_devices_close(void);
/* They are never closed: their descriptors may have become the program's. */
void open_devices_forget(void);
