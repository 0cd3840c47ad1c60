#include "scan/x86.h"

#include <string.h>

enum { LONGEST = 15, REX_B = 1, REX_X = 2, REX_R = 4, REX_W = 8, STACK_ALONE = 0x24 /* as a SIB byte */ };

/*
 * What follows each opcode, 16 to a row. `.` nothing; `m` a ModRM byte; `b`, `w` and `d` 1, 2 and 4 bytes; `z` 2 or 4;
 * `v` 2, 4 or 8; `a` an address; `B` and `Z` a ModRM byte and then `b` or `z`; `t` and `T` the same, but only for TEST;
 * `e` the operands of ENTER. `p` is a prefix, `r` is REX, and `x` leads to another table.
 */
static const char ONE_BYTE_OPERANDS[] = "mmmmbz..mmmmbz.x"
					"mmmmbz..mmmmbz.."
					"mmmmbzp.mmmmbzp."
					"mmmmbzp.mmmmbzp."
					"rrrrrrrrrrrrrrrr"
					"................"
					"..xmppppzZbB...."
					"bbbbbbbbbbbbbbbb"
					"BZ.Bmmmmmmmmmmmm"
					"................"
					"aaaa....bz......"
					"bbbbbbbbvvvvvvvv"
					"BBw.xxBZe.w..b.."
					"mmmm....mmmmmmmm"
					"bbbbbbbbdd.b...."
					"p.pp..tT......mm";

static const char TWO_BYTE_OPERANDS[] = "mmmm.........m.B"
					"mmmmmmmmmmmmmmmm"
					"mmmm....mmmmmmmm"
					"........x.x....."
					"mmmmmmmmmmmmmmmm"
					"mmmmmmmmmmmmmmmm"
					"mmmmmmmmmmmmmmmm"
					"BBBBmmm.mm..mmmm"
					"dddddddddddddddd"
					"mmmmmmmmmmmmmmmm"
					"...mBm.....mBmmm"
					"mmmmmmmmmmBmmmmm"
					"mmBmBBBm........"
					"mmmmmmmmmmmmmmmm"
					"mmmmmmmmmmmmmmmm"
					"mmmmmmmmmmmmmmmm";

/*
 * The register that each opcode changes: `R` and `M` that of ModRM's reg or r/m field, `O` that in the opcode, `A` rax,
 * `-` none, and `g` depends on the reg field. `!` is an unusual opcode.
 */
static const char ONE_BYTE_TARGETS[] = "!M!R!A!!MMRRAA!-"
				       "!M!R!!!!!M!R!!!!"
				       "MMRRAA-!!M!R!A-!"
				       "MMRRAA-!-------!"
				       "----------------"
				       "--------OOOOOOOO"
				       "!!-R-----R-R!!!!"
				       "----------------"
				       "gg!g--RRMMRR!R!!"
				       "-AAAAAAAA-!!!!!!"
				       "!!!!--!!----!!!!"
				       "OOOOOOOOOOOOOOOO"
				       "MM!---MM!-!!-!!!"
				       "MMMM!!!!!!!!!!!!"
				       "!!!!!!!!--!-!!!!"
				       "-!---!gg!!!!!!gg";

enum x86_map { MAP_ONE_BYTE, MAP_0F, MAP_0F38, MAP_0F3A };

/* An instruction, taken apart. */
struct x86_fields {
	const uint8_t *next;
	enum x86_map map;
	uint8_t opcode, rex;
	bool short_operand, short_address, vector;
	unsigned extension, reg, rm; /* of ModRM; `rm` is X86_NO_REGISTER for memory */
	int32_t immediate;
	const uint8_t *distance; /* of an operand that is relative to the instruction pointer */
	bool through_pointer;
};

static void read_prefixes(struct x86_fields *fields)
{
	for (int count = 0; count < LONGEST; count++, fields->next++) {
		uint8_t byte = *fields->next;
		char kind = ONE_BYTE_OPERANDS[byte];

		if (kind != 'p' && kind != 'r')
			return;
		fields->rex = kind == 'r' ? byte : 0;
		fields->short_operand |= byte == 0x66;
		fields->short_address |= byte == 0x67;
	}
}

/* Returns what follows it. */
static char read_opcode(struct x86_fields *fields)
{
	uint8_t first = fields->opcode = *fields->next++;

	if (ONE_BYTE_OPERANDS[first] != 'x')
		return ONE_BYTE_OPERANDS[first];
	fields->vector = first != 0x0f;
	fields->map = MAP_0F;
	if (first == 0xc5) {
		fields->next++;
	} else if (fields->vector) {
		fields->map = *fields->next & 7 ?: MAP_0F;
		fields->next += first == 0xc4 ? 2 : 3;
	} else if (TWO_BYTE_OPERANDS[*fields->next] == 'x') {
		fields->map = *fields->next++ == 0x38 ? MAP_0F38 : MAP_0F3A;
	}
	fields->opcode = *fields->next++;
	if (fields->map == MAP_0F)
		return TWO_BYTE_OPERANDS[fields->opcode];
	return fields->map == MAP_0F3A ? 'B' : 'm';
}

static void read_modrm(struct x86_fields *fields)
{
	uint8_t modrm = *fields->next++;
	unsigned mode = modrm >> 6, base = modrm & 7;

	fields->extension = modrm >> 3 & 7;
	fields->reg = fields->extension + (fields->rex & REX_R ? 8 : 0);
	if (mode == 3) {
		fields->rm = base + (fields->rex & REX_B ? 8 : 0);
		return;
	}
	if (mode == 0 && base == X86_RBP)
		fields->distance = fields->next;
	fields->through_pointer =
		fields->short_address || !(fields->distance || (base == X86_RSP && *fields->next == STACK_ALONE &&
								!(fields->rex & (REX_B | REX_X)) && !fields->vector));
	if (base == X86_RSP)
		base = *fields->next++ & 7;
	if (mode == 1)
		fields->next += 1;
	else if (mode == 2 || base == X86_RBP)
		fields->next += 4;
}

static bool has_modrm(char operands)
{
	return operands == 'm' || operands == 'B' || operands == 'Z' || operands == 't' || operands == 'T';
}

static unsigned immediate_size(const struct x86_fields *fields, char operands)
{
	unsigned word = fields->short_operand && !(fields->rex & REX_W) ? 2 : 4;

	switch (operands) {
	case 'b':
	case 'B':
		return 1;
	case 'w':
		return 2;
	case 'e':
		return 3;
	case 'd':
		return 4;
	case 'z':
	case 'Z':
		return word;
	case 'v':
		return fields->rex & REX_W ? 8 : word;
	case 'a':
		return fields->short_address ? 4 : 8;
	case 't':
		return fields->extension < 2 ? 1 : 0;
	case 'T':
		return fields->extension < 2 ? word : 0;
	default:
		return 0;
	}
}

static void read_immediate(struct x86_fields *fields, unsigned size)
{
	uint32_t value = 0;

	for (unsigned i = 0; i < size && i < sizeof value; i++)
		value |= (uint32_t)fields->next[i] << 8 * i;
	fields->immediate = (int32_t)value;
	fields->next += size;
}

static unsigned target_in_group(const struct x86_fields *fields)
{
	if (fields->opcode <= 0x83) /* arithmetic, or CMP */
		return fields->extension == 7 ? X86_NO_REGISTER : fields->rm;
	if (fields->opcode >= 0xfe) /* INC and DEC, or jumps and PUSH */
		return fields->extension < 2 ? fields->rm : X86_NO_REGISTER;
	if (fields->extension < 2) /* TEST */
		return X86_NO_REGISTER;
	return fields->extension < 4 ? fields->rm : X86_RAX;
}

static unsigned one_byte_target(const struct x86_fields *fields)
{
	switch (ONE_BYTE_TARGETS[fields->opcode]) {
	case 'R':
		return fields->reg;
	case 'M':
		return fields->rm;
	case 'O':
		return (fields->opcode & 7) + (fields->rex & REX_B ? 8 : 0);
	case 'A':
		return X86_RAX;
	case 'g':
		return target_in_group(fields);
	default:
		return X86_NO_REGISTER;
	}
}

static enum x86_effect one_byte_effect(const struct x86_fields *fields)
{
	switch (fields->opcode) {
	case 0xb8 ... 0xbf:
	case 0xc7:
		return X86_SET;
	case 0x29: /* SUB or XOR with itself gives 0 */
	case 0x2b:
	case 0x31:
	case 0x33:
		return fields->reg == fields->rm ? X86_SET : X86_OTHER;
	case 0x63:
	case 0x89:
	case 0x8b:
		return fields->rm == X86_NO_REGISTER ? X86_OTHER : X86_COPY;
	case 0x68:
	case 0x6a:
		return X86_PUSH;
	case 0x58 ... 0x5f:
		return X86_POP;
	case 0xe8:
		return X86_CALL;
	case 0xc3:
	case 0xcc:
	case 0xe9:
	case 0xeb:
		return X86_LEAVE;
	case 0xff:
		if (fields->extension == 2)
			return X86_CALL;
		return fields->extension == 4 ? X86_LEAVE : X86_OTHER;
	default:
		return X86_OTHER;
	}
}

static void describe_one_byte(const struct x86_fields *fields, struct x86_instruction *instruction)
{
	instruction->effect = one_byte_effect(fields);
	instruction->target = one_byte_target(fields);
	instruction->source = instruction->target == fields->reg ? fields->rm : fields->reg;
	instruction->value = fields->immediate;
	instruction->unusual = ONE_BYTE_TARGETS[fields->opcode] == '!';
}

static void describe_two_byte(const struct x86_fields *fields, struct x86_instruction *instruction)
{
	switch (fields->opcode) {
	case 0x05:
		instruction->effect = X86_SYSCALL;
		break;
	case 0x0b: /* UD2 */
		instruction->effect = X86_LEAVE;
		break;
	case 0x40 ... 0x4f: /* CMOV */
	case 0xaf: /* IMUL */
	case 0xb6 ... 0xb8: /* MOVZX, POPCNT */
	case 0xbc ... 0xbf: /* bit scans, MOVSX */
		instruction->target = fields->reg;
		break;
	case 0x7e: /* MOVD */
	case 0x90 ... 0x9f: /* SETcc */
		instruction->target = fields->rm;
		break;
	default:
		break;
	}
}

static bool is_branch(const struct x86_fields *fields)
{
	uint8_t opcode = fields->opcode;

	if (fields->map != MAP_ONE_BYTE)
		return fields->map == MAP_0F && !fields->vector && opcode >> 4 == 8;
	return opcode >> 4 == 7 || (opcode >= 0xe0 && opcode <= 0xe3) || opcode == 0xe8 || opcode == 0xe9 ||
	       opcode == 0xeb || (opcode == 0xc7 && fields->extension == 7) /* XBEGIN */;
}

static void describe_addresses(const struct x86_fields *fields, const uint8_t *code, unsigned immediate,
			       struct x86_instruction *instruction)
{
	bool one_byte = fields->map == MAP_ONE_BYTE;
	bool reads_nothing = one_byte ? fields->opcode == 0x8d /* LEA */
				      : fields->map == MAP_0F && !fields->vector && fields->opcode == 0x1f /* NOP */;

	if (is_branch(fields)) {
		instruction->distance_at = instruction->length - immediate;
		instruction->distance_size = immediate;
		instruction->distance = immediate == 1 ? (int8_t)fields->immediate : fields->immediate;
	} else if (fields->distance) {
		instruction->distance_at = fields->distance - code;
		instruction->distance_size = sizeof instruction->distance;
		memcpy(&instruction->distance, fields->distance, sizeof instruction->distance);
	}
	instruction->jumps_anywhere =
		one_byte && fields->opcode == 0xff && (fields->extension == 4 || fields->extension == 5);
	instruction->may_fault = fields->through_pointer && !reads_nothing;
}

struct x86_instruction x86_decode(const uint8_t *code, size_t size)
{
	struct x86_instruction instruction = { .target = X86_NO_REGISTER };
	uint8_t padded[3 * LONGEST];

	/* With room for the longest run of prefixes and all that can follow it, no read needs a check of its own. */
	if (size < sizeof padded)
		code = memcpy(memset(padded, 0, sizeof padded), code, size);

	struct x86_fields fields = { .next = code, .reg = X86_NO_REGISTER, .rm = X86_NO_REGISTER };

	read_prefixes(&fields);

	char operands = read_opcode(&fields);

	if (has_modrm(operands))
		read_modrm(&fields);

	unsigned immediate = immediate_size(&fields, operands);

	read_immediate(&fields, immediate);
	instruction.length = fields.next - code;
	if (instruction.length > LONGEST || instruction.length > size)
		return (struct x86_instruction){ .length = 1, .target = X86_NO_REGISTER, .unusual = true };
	if (fields.map == MAP_ONE_BYTE)
		describe_one_byte(&fields, &instruction);
	else if (fields.map == MAP_0F && !fields.vector)
		describe_two_byte(&fields, &instruction);
	describe_addresses(&fields, code, immediate, &instruction);
	return instruction;
}
