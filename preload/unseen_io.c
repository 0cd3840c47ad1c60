/* Calls after which libc or the kernel uses a socket past our sight. */
#include "preload/preload.h"

#include <aio.h>
#include <stdarg.h>
#include <stdio.h>

HOOK(int, __vdprintf_chk, int fd, int level, const char *format, va_list arguments)
{
	process_pin_descriptor(fd, REASON_STDIO);
	return NEXT(__vdprintf_chk)(fd, level, format, arguments);
}

HOOK(int, vdprintf, int fd, const char *format, va_list arguments)
{
	process_pin_descriptor(fd, REASON_STDIO);
	return NEXT(vdprintf)(fd, format, arguments);
}

HOOK(int, __dprintf_chk, int fd, int level, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	int result = hook___vdprintf_chk(fd, level, format, arguments);

	va_end(arguments);
	return result;
}

HOOK(int, dprintf, int fd, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	int result = hook_vdprintf(fd, format, arguments);

	va_end(arguments);
	return result;
}

HOOK(void, backtrace_symbols_fd, void *const *frames, int count, int fd)
{
	process_pin_descriptor(fd, REASON_STDIO);
	NEXT(backtrace_symbols_fd)(frames, count, fd);
}

/* Before glibc 2.34 these are in librt, which may come later, with a plugin. */
#define NEXT_IN_LIBRT(name) ((typeof(hook_##name) *)(hooked_##name.original ?: libc_resolve_in("librt.so.1", #name)))

HOOK(int, aio_read, struct aiocb *request)
{
	process_pin_descriptor(request->aio_fildes, REASON_ASYNC_IO);
	return NEXT_IN_LIBRT(aio_read)(request);
}
ALIAS(aio_read64, aio_read);

HOOK(int, aio_write, struct aiocb *request)
{
	process_pin_descriptor(request->aio_fildes, REASON_ASYNC_IO);
	return NEXT_IN_LIBRT(aio_write)(request);
}
ALIAS(aio_write64, aio_write);

HOOK(int, lio_listio, int mode, struct aiocb *const requests[], int count, struct sigevent *event)
{
	for (int i = 0; i < count; i++)
		if (requests[i])
			process_pin_descriptor(requests[i]->aio_fildes, REASON_ASYNC_IO);
	return NEXT_IN_LIBRT(lio_listio)(mode, requests, count, event);
}
ALIAS(lio_listio64, lio_listio);
