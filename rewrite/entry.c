#include "rewrite/entry.h"

#include <sched.h>
#include <sys/syscall.h>

#include "rewrite/rewriter.h"

bool site_serve(struct site_call *call);

static bool starts_thread(const struct site_call *call)
{
	const long *arguments = call->arguments;
	bool has_flags = call->number == SYS_clone || (call->number == SYS_clone3 && arguments[0]);
	long flags = !has_flags ? 0 : call->number == SYS_clone ? arguments[0] : *(const long *)arguments[0];

	return flags & CLONE_VM && !(flags & CLONE_VFORK);
}

/* A thread that libc did not start has none of its storage. Before one starts, the host hands every stream back. */
__attribute__((used)) bool site_serve(struct site_call *call)
{
	static _Atomic bool has_foreign_threads;

	if (load_relaxed(&has_foreign_threads))
		return false;
	if (rewriter_host->serve(call))
		return true;
	if (starts_thread(call))
		has_foreign_threads = true;
	return false;
}

/* XSAVE's mask is that of SSE, AVX and AVX-512, whose state ends at 2688. Its header, at 512, must start as zeros. */
__asm__(".pushsection .text\n"
	".balign 16\n"
	".globl site_entry\n"
	".hidden site_entry\n"
	".type site_entry, @function\n"
	"site_entry:\n"
	"endbr64\n"
	"pushfq\n"
	"push %rbp\n"
	"mov %rsp, %rbp\n"
	".irp name, r9, r8, r10, rdx, rsi, rdi, rax\n"
	"push %\\name\n"
	".endr\n"
	"sub $2688, %rsp\n"
	"and $-64, %rsp\n"
	"xor %edx, %edx\n"
	".irp word, 0, 1, 2, 3, 4, 5, 6, 7\n"
	"mov %rdx, 512 + 8 * \\word(%rsp)\n"
	".endr\n"
	"mov $0xe6, %eax\n"
	"xsave (%rsp)\n"
	"cld\n"
	"lea -56(%rbp), %rdi\n"
	"call site_serve\n"
	"movzbl %al, %ecx\n"
	"xor $1, %ecx\n"
	"xor %edx, %edx\n"
	"mov $0xe6, %eax\n"
	"xrstor (%rsp)\n"
	"lea -56(%rbp), %rsp\n"
	".irp name, rax, rdi, rsi, rdx, r10, r8, r9, rbp\n"
	"pop %\\name\n"
	".endr\n"
	"popfq\n"
	"ret\n"
	".size site_entry, . - site_entry\n"
	".popsection");
