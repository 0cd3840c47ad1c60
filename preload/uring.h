/* io_uring through syscall(). Each has the system call's arguments. */
#pragma once

/* Returns the call's result, or a negative errno. */
long uring_setup(long entries, long parameters);
void uring_before_enter(int fd, unsigned count, unsigned flags);
void uring_before_register(unsigned operation, const void *argument, unsigned count);
