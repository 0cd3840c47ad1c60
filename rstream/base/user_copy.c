/*
 * In assembly, so that a fault is known by its address, and there is no frame or saved register to restore. The vector
 * registers are wiped, as a core dump or a child would keep a stream's bytes in them.
 */
#include "rstream/base/user_copy.h"

#include <ucontext.h>

#define SYMBOL(name) ".globl " name "\n.hidden " name "\n" name ":\n"
#define FUNCTION(name) ".balign 32\n.type " name ", %function\n" SYMBOL(name)

// clang-format off
#if defined(__x86_64__)

#define DONE "mov $1, %eax\n ret\n"
#define WIPE "xorps %xmm0, %xmm0\n xorps %xmm1, %xmm1\n xorps %xmm2, %xmm2\n xorps %xmm3, %xmm3\n"
#define LOAD_LINE "movups (%rsi), %xmm0\n movups 16(%rsi), %xmm1\n movups 32(%rsi), %xmm2\n movups 48(%rsi), %xmm3\n"
#define STORE_LINE(move) move " %xmm0, (%rdi)\n" move " %xmm1, 16(%rdi)\n" move " %xmm2, 32(%rdi)\n" move " %xmm3, 48(%rdi)\n"

/* A length between two powers of two is copied as its beginning and its end, which overlap. */
__asm__(".pushsection .text\n"
	FUNCTION("user_copy")
	".cfi_startproc\n endbr64\n"
	"cmp $32, %rdx\n ja 4f\n"
	"cmp $16, %edx\n jae 3f\n"
	"cmp $8, %edx\n jae 2f\n"
	"cmp $4, %edx\n jae 1f\n"
	"test %edx, %edx\n jz 0f\n"
	"movzbl (%rsi), %eax\n mov %al, (%rdi)\n"
	"cmp $1, %edx\n je 0f\n"
	"movzwl -2(%rsi,%rdx), %eax\n mov %ax, -2(%rdi,%rdx)\n"
	"0:" DONE
	"1: mov (%rsi), %eax\n mov -4(%rsi,%rdx), %ecx\n mov %eax, (%rdi)\n mov %ecx, -4(%rdi,%rdx)\n" DONE
	"2: mov (%rsi), %rax\n mov -8(%rsi,%rdx), %rcx\n mov %rax, (%rdi)\n mov %rcx, -8(%rdi,%rdx)\n" DONE
	"3: movups (%rsi), %xmm0\n movups -16(%rsi,%rdx), %xmm1\n"
	"movups %xmm0, (%rdi)\n movups %xmm1, -16(%rdi,%rdx)\n" WIPE DONE
	"4: cmp $64, %rdx\n ja 5f\n"
	"movups (%rsi), %xmm0\n movups 16(%rsi), %xmm1\n movups -32(%rsi,%rdx), %xmm2\n movups -16(%rsi,%rdx), %xmm3\n"
	"movups %xmm0, (%rdi)\n movups %xmm1, 16(%rdi)\n movups %xmm2, -32(%rdi,%rdx)\n movups %xmm3, -16(%rdi,%rdx)\n"
	WIPE DONE
	"5: cmp $2048, %rdx\n ja 7f\n"
	"6:" LOAD_LINE STORE_LINE("movups")
	"add $64, %rsi\n add $64, %rdi\n sub $64, %rdx\n cmp $64, %rdx\n ja 6b\n"
	"lea -64(%rsi,%rdx), %rsi\n lea -64(%rdi,%rdx), %rdi\n" LOAD_LINE STORE_LINE("movups") WIPE DONE
	/* A string move is fastest to the start of a cache line. */
	"7:" LOAD_LINE STORE_LINE("movups")
	"mov %edi, %eax\n neg %eax\n and $63, %eax\n add %rax, %rsi\n add %rax, %rdi\n sub %rax, %rdx\n"
	"mov %rdx, %rcx\n rep movsb\n" WIPE DONE

	FUNCTION("user_copy_streaming")
	"endbr64\n jmp 1f\n"
	"0:" LOAD_LINE STORE_LINE("movntps")
	"add $64, %rsi\n add $64, %rdi\n"
	"1: sub $64, %rdx\n jae 0b\n"
	"sfence\n" WIPE DONE

	FUNCTION("user_copy_failed")
	WIPE "sfence\n xor %eax, %eax\n ret\n"
	".cfi_endproc\n.size user_copy, user_copy_streaming - user_copy\n"
	".size user_copy_streaming, user_copy_failed - user_copy_streaming\n.popsection");

#define PROGRAM_COUNTER(context) ((context)->uc_mcontext.gregs[REG_RIP])

#else

#define DONE "mov w0, #1\n ret\n"
#define WIPE "movi v0.16b, #0\n movi v1.16b, #0\n"

/* These cores notice a long run of stores by themselves, so streaming needs no code of its own. */
__asm__(".pushsection .text\n"
	FUNCTION("user_copy") ".type user_copy_streaming, %function\n" SYMBOL("user_copy_streaming")
	".cfi_startproc\n hint 34\n" /* bti c */
	"add x4, x1, x2\n add x5, x0, x2\n"
	"cmp x2, #32\n b.hi 4f\n"
	"cmp x2, #16\n b.hs 3f\n"
	"tbnz x2, #3, 2f\n"
	"tbnz x2, #2, 1f\n"
	"cbz x2, 0f\n"
	"ldrb w6, [x1]\n strb w6, [x0]\n"
	"tbz x2, #1, 0f\n"
	"ldurh w6, [x4, #-2]\n sturh w6, [x5, #-2]\n"
	"0:" DONE
	"1: ldr w6, [x1]\n ldur w7, [x4, #-4]\n str w6, [x0]\n stur w7, [x5, #-4]\n" DONE
	"2: ldr x6, [x1]\n ldur x7, [x4, #-8]\n str x6, [x0]\n stur x7, [x5, #-8]\n" DONE
	"3: ldr q0, [x1]\n ldur q1, [x4, #-16]\n str q0, [x0]\n stur q1, [x5, #-16]\n" WIPE DONE
	"4: ldp q0, q1, [x1], #32\n stp q0, q1, [x0], #32\n sub x2, x2, #32\n cmp x2, #32\n b.hi 4b\n"
	"ldp q0, q1, [x4, #-32]\n stp q0, q1, [x5, #-32]\n" WIPE DONE

	FUNCTION("user_copy_failed")
	WIPE "mov w0, #0\n ret\n"
	".cfi_endproc\n.size user_copy, user_copy_failed - user_copy\n.popsection");

#define PROGRAM_COUNTER(context) ((context)->uc_mcontext.pc)

#endif
// clang-format on

__attribute__((visibility("hidden"))) bool user_copy_failed(void);

bool user_copy_recover(void *context)
{
	ucontext_t *state = context;
	uintptr_t at = PROGRAM_COUNTER(state);

	if (at < (uintptr_t)user_copy || at >= (uintptr_t)user_copy_failed)
		return false;
	PROGRAM_COUNTER(state) = (uintptr_t)user_copy_failed;
	return true;
}
