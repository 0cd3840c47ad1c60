/*
 * Defining libc's names. An exported name is one jump, through its hook's `entry`. That leads to our function, or to
 * another interposer's when one comes between us and libc; see redirect.h.
 */
#pragma once

/* Each hook leaves one in the section "hooks", so that there is no list to keep. */
struct hook {
	void *entry; /* first, for the jump */
	const char *name;
	void *function;
	void *original; /* libc's function, once libc's symbol leads to ours */
};

#if defined(__x86_64__)
#define LANDING_PAD "endbr64\n"
#define JUMP_THROUGH(pointer) "jmp *" pointer "(%rip)\n"
#else
#define LANDING_PAD "hint 34\n" /* bti c */
#define JUMP_THROUGH(pointer) "adrp x16, " pointer "\nldr x16, [x16, :lo12:" pointer "]\nbr x16\n"
#endif

#define ASSEMBLY_FUNCTION(name, body)                                                                                  \
	__asm__(".pushsection .text\n.balign 16\n.globl " name "\n.type " name ", %function\n" name ":\n"              \
		".cfi_startproc\n" LANDING_PAD body ".cfi_endproc\n.size " name ", . - " name "\n.popsection")

/* musl's headers define fopen64 and its kin as macros, so a name is pasted and quoted before it can expand. */
#define EXPORT_AS(variable, name, function)                                                                            \
	struct hook variable __attribute__((used, section("hooks"), aligned(32))) = { function, name, function, 0 };   \
	ASSEMBLY_FUNCTION(name, JUMP_THROUGH("hooked_" name))
#define EXPORT_HOOK(name, function) EXPORT_AS(hooked_##name, #name, function)

/* Defines the function hook_NAME, whose type need not match libc's declaration, and exports it as NAME. */
#define HOOK(type, name, ...)                                                                                          \
	type hook_##name(__VA_ARGS__);                                                                                 \
	EXPORT_HOOK(name, hook_##name);                                                                                \
	type hook_##name(__VA_ARGS__)
#define ALIAS(name, of) EXPORT_AS(hooked_##name, #name, hook_##of)

#if defined(__x86_64__)
#define PUSH(name) "push %" name "\n.cfi_adjust_cfa_offset 8\n"
#define POP(name) "pop %" name "\n.cfi_adjust_cfa_offset -8\n"
#define SAVE_ARGUMENTS PUSH("rdi") PUSH("rsi") PUSH("rdx")
#define RESTORE_ARGUMENTS POP("rdx") POP("rsi") POP("rdi")
#define CALL_AND_JUMP(name) SAVE_ARGUMENTS "call " name "\n" RESTORE_ARGUMENTS "jmp *%rax\n"
#else
#define SAVE_ARGUMENTS "stp x0, x1, [sp, -32]!\n.cfi_def_cfa_offset 32\nstp x2, x30, [sp, 16]\n.cfi_offset 30, -8\n"
#define RESTORE_ARGUMENTS "ldp x2, x30, [sp, 16]\n.cfi_restore 30\nldp x0, x1, [sp], 32\n.cfi_def_cfa_offset 0\n"
#define CALL_AND_JUMP(name) SAVE_ARGUMENTS "bl " name "\nmov x16, x0\n" RESTORE_ARGUMENTS "br x16\n"
#endif

/*
 * For a function of up to three arguments that looks at its return address. The hook calls `before` with them, and then
 * jumps to the function that this returns. C cannot promise a jump.
 */
#define JUMPING_HOOK(name, before)                                                                                     \
	extern void hook_##name(void) __attribute__((visibility("hidden")));                                           \
	ASSEMBLY_FUNCTION("hook_" #name, ".hidden hook_" #name "\n" CALL_AND_JUMP(#before));                           \
	EXPORT_HOOK(name, hook_##name)
