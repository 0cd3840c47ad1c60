#include "rewrite/go/entry.h"

#include <pthread.h>
#include <sys/mman.h>

#include "rewrite/go/calls.h"
#include "rewrite/plan.h"

/* A signal's handler may make a call while one is under way, so the stack has several levels. */
#define LEVEL_SIZE 0x40000
#define STACK_SIZE (4 * LEVEL_SIZE)
#define TEXT(value) QUOTED(value)
#define QUOTED(value) #value

enum { GUARD_SIZE = 4096 };

/* The top of the first free level, or NULL before the thread's first call. */
__attribute__((used)) THREAD_LOCAL char *go_stack_top;
static THREAD_LOCAL bool is_registered;
static pthread_key_t stack_key;

void go_serve(struct go_frame *frame);

static void free_stack(void *top)
{
	go_stack_top = NULL;
	is_registered = false;
	munmap((char *)top - STACK_SIZE, STACK_SIZE);
}

bool go_entry_prepare(void)
{
	return !pthread_key_create(&stack_key, free_stack);
}

static void register_stack(char *top)
{
	int saved = errno;

	is_registered = true;
	mprotect(top - STACK_SIZE, GUARD_SIZE, PROT_NONE);
	pthread_setspecific(stack_key, top);
	errno = saved;
}

__attribute__((used)) void go_serve(struct go_frame *frame)
{
	char *top = (char *)(frame + 1);

	if (unlikely(!is_registered))
		register_stack(top);
	/* A vfork child shares this thread's storage and never comes back from exec. No handler runs in it. */
	if (unlikely(go_calls_may_vfork) && go_calls_in_vfork_child())
		go_stack_top = top;
	if (go_calls_serve(frame))
		frame->resume += SYSCALL_SIZE;
}

/*
 * Until the stack is ours, values wait in vector registers, which Go's assembly does not expect to last. Go does expect
 * xmm15 to be zero. The level is taken before anything is stored in it, and given back after the last load.
 */
__asm__(".pushsection .text\n"
	".balign 16\n"
	".globl go_entry\n"
	".hidden go_entry\n"
	".type go_entry, @function\n"
	"go_entry:\n"
	"endbr64\n"
	"mov go_stack_top@gottpoff(%rip), %r11\n"
	"cmpq $0, %fs:(%r11)\n"
	"je 2f\n"
	"1: movq %rsp, %xmm0\n"
	"mov %fs:(%r11), %rsp\n"
	"subq $" TEXT(
		LEVEL_SIZE) ", %fs:(%r11)\n"
			    "movq %xmm0, %r11\n"
			    ".irp name, r11, rcx, r13, r12, r9, r8, r10, rdx, rsi, rdi, rax\n"
			    "push %\\name\n"
			    ".endr\n"
			    "mov %rsp, %rdi\n"
			    "push %rax\n"
			    "call go_serve\n"
			    ".irp name, rax, rax, rdi, rsi, rdx, r10, r8, r9, r12, r13, rcx, r11\n"
			    "pop %\\name\n"
			    ".endr\n"
			    "movq %r11, %xmm0\n"
			    "mov go_stack_top@gottpoff(%rip), %r11\n"
			    "mov %rsp, %fs:(%r11)\n"
			    "movq %xmm0, %rsp\n"
			    "pxor %xmm15, %xmm15\n"
			    "jmp *%rcx\n"

			    /* The thread's first call maps its stack. If that fails, the call does. */
			    "2: movq %rax, %xmm0; movq %rdi, %xmm1; movq %rsi, %xmm2; movq %rdx, %xmm3\n"
			    "movq %r10, %xmm4; movq %r8, %xmm5; movq %r9, %xmm6; movq %rcx, %xmm7\n"
			    "mov $9, %eax\n" /* mmap */
			    "xor %edi, %edi\n"
			    "mov $" TEXT(
				    STACK_SIZE) ", %esi\n"
						"mov $" TEXT(
							PROT_READ |
							PROT_WRITE) ", %edx\n"
								    "mov $" TEXT(
									    MAP_PRIVATE | MAP_ANONYMOUS |
									    MAP_NORESERVE |
									    MAP_STACK) ", %r10d\n"
										       "mov $-1, %r8\n"
										       "xor %r9d, %r9d\n"
										       "syscall\n"
										       "movq %xmm1, %rdi; movq %xmm2, "
										       "%rsi; movq %xmm3, %rdx\n"
										       "movq %xmm4, %r10; movq %xmm5, "
										       "%r8; movq %xmm6, %r9; movq "
										       "%xmm7, %rcx\n"
										       "test %rax, %rax\n"
										       "js 3f\n"
										       "add $" TEXT(
											       STACK_SIZE) ", %rax\n"
													   "mov "
													   "go_stack_"
													   "top@"
													   "gottpoff(%"
													   "rip), "
													   "%r11\n"
													   "mov %rax, "
													   "%fs:(%r11)"
													   "\n"
													   "movq "
													   "%xmm0, "
													   "%rax\n"
													   "jmp 1b\n"
													   "3: add $2, "
													   "%rcx\n"
													   "jmp *%rcx\n"
													   ".size "
													   "go_entry, "
													   ". - "
													   "go_entry\n"
													   ".popsectio"
													   "n");
