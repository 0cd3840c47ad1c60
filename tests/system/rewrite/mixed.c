/*
 * A program that mixes libc's calls with system call instructions, as Rust on rustix does. It forks an echo server, and
 * prints the bytes that it has moved. With -DCRAMPED one site has no room for a jump anywhere near it.
 */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rstream/base/sys.h"

#define expect(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d\n", __LINE__), exit(1)))

enum { REQUESTS = 10000, SIZE = 1000 };

#if defined(__x86_64__)
long write_keeping_state(int fd, const void *bytes, size_t size);

/*
 * Gives -1 unless the red zone, the carry flag and the registers have come through. The only long instruction nearby
 * reads a fixed address, and is the target of a jump.
 */
__asm__(".text\n"
	"write_keeping_state:\n"
	".fill 200, 1, 0x90\n"
	"mov %rdx, -128(%rsp); movq %rsi, %xmm0; movq %rdi, %xmm9; mov %rdx, %r8\n"
	"jmp 1f\n"
	"ud2\n"
#ifdef CRAMPED
	"1:\n"
#else
	"1: mov one(%rip), %r9\n"
#endif
	".fill 40, 1, 0x90\n"
	"mov $1, %eax\n"
	"cmp $2, %eax\n"
	"syscall\n"
	"jnc 2f\n"
	"cmp -128(%rsp), %r8; jne 2f\n"
	"movq %xmm0, %rcx; cmp %rcx, %rsi; jne 2f\n"
	"movq %xmm9, %rcx; cmp %rcx, %rdi; jne 2f\n"
#ifndef CRAMPED
	"cmp $1, %r9; jne 2f\n"
#endif
	"ret\n"
	"2: or $-1, %rax\n"
	".fill 200, 1, 0x90\n"
	"ret\n"
	".data\n"
	"one: .quad 1\n"
	".text");
#else
#define write_keeping_state write
#endif

static void serve(int listener)
{
	int fd = sys(accept4, listener, NULL, NULL, 0);
	char bytes[SIZE];

	for (long size; (size = sys(read, fd, bytes, sizeof bytes)) > 0;)
		expect(write(fd, bytes, size) == size);
	sys(exit_group, 0);
}

static void exchange(int fd, int set, int request)
{
	char sent[SIZE], received[SIZE];
	struct epoll_event event = { 0 };

	memset(sent, request, sizeof sent);
	errno = EDOM;
	expect(write_keeping_state(fd, sent, SIZE / 2) == SIZE / 2 && sys(write, -1, sent, 1) == -EBADF &&
	       errno == EDOM);
	expect(write(fd, sent + SIZE / 2, SIZE / 2) == SIZE / 2);
	expect(sys(epoll_pwait, set, &event, 1, -1, NULL, 0) == 1 && event.data.fd == fd);
	expect(recv(fd, received, SIZE, MSG_WAITALL) == SIZE && !memcmp(sent, received, SIZE));
}

int main(void)
{
	struct sockaddr_in address = { AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	socklen_t length = sizeof address;
	int listener = sys(socket, AF_INET, SOCK_STREAM, 0), status;

	expect(!bind(listener, (void *)&address, length) && !getsockname(listener, (void *)&address, &length));
	expect(!sys(listen, listener, 1) && !setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	if (!fork())
		serve(listener);

	int fd = socket(AF_INET, SOCK_STREAM, 0), set = sys(epoll_create1, 0);

	expect(!sys(connect, fd, &address, length) &&
	       !setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	expect(!sys(epoll_ctl, set, EPOLL_CTL_ADD, fd, (&(struct epoll_event){ EPOLLIN, { .fd = fd } })));
	for (int request = 0; request < REQUESTS; request++)
		exchange(fd, set, request);
	expect(!sys(close, fd) && wait(&status) > 0 && !status);
	printf("%d\n", 2 * REQUESTS * SIZE);
	return 0;
}
