/* The ROM of a PC that runs one static Linux program, on one thread, with no BIOS and no Linux.

   It enters long mode, turns on every register that the processor has, and answers the few system
   calls that the C library needs. bochs.py describes the disk. A fault ends the program, with the
   address of the instruction as its exit status. */
#include <elf.h>
#include <errno.h>
#include <sys/syscall.h>

/* The first GiB is mapped to itself. The stack ends where the program starts, at 4 MiB. */
enum { PAGE = 4096, HEAP = 24 << 20, INPUT = 32 << 20, OUTPUT = 80 << 20, FRAMES = 128 << 20 };
static long heap, frames, mapped, consumed;
static struct { long program_bytes, input_bytes; char bytes[]; } *const in = (void *)INPUT;
static struct { long status, count; char bytes[]; } *const out = (void *)OUTPUT;

asm(".section .reset, \"ax\"; .code16; ljmp $0xF000, $start - 0xF0000; .balign 16\n"
    ".text; start: lgdtl %cs:gdt - 0xF0000\n"
    "movl $0x2003, 0x1000; movl $0x3003, 0x2000; mov $0x3000, %di; mov $0x83, %eax\n"
    "1: mov %eax, (%di); add $0x200000, %eax; add $8, %di; cmp $0x4000, %di; jb 1b\n"
    "mov $0x1000, %eax; mov %eax, %cr3; mov $0x50620, %eax; mov %eax, %cr4\n" /* PAE, SSE, XSAVE */
    "mov $0xC0000080, %ecx; mov $0x101, %eax; xor %edx, %edx; wrmsr\n" /* Long mode, `syscall` */
    "mov $0x80000033, %eax; mov %eax, %cr0; ljmpl $8, $2f\n"
    "gdt: .word 15; .long gdt; .word 0; .quad 0x00209B0000000000\n"
    ".code64; 2: mov $13, %eax; xor %ecx, %ecx; cpuid; xor %ecx, %ecx; xor %edx, %edx; xsetbv\n"
    "mov $0xC0000082, %ecx; mov $trap, %eax; wrmsr; dec %ecx; mov $8, %edx; wrmsr; fninit\n"
    "mov $0x400000, %esp; call load\n" /* Then come `argc`, `argv`, `envp` and the vector. */
    "push $0; push $0; push $start; push $25; push $4096; push $6; push $0; push $0; push $start\n"
    "push $1; xor %edx, %edx; jmp *%rax\n"
    "fault: or $8, %rsp; pop %rdi; mov $231, %ecx; call serve\n" /* Skips any error code. */
    "trap: lea -128(%rsp), %rsp; .irp r, r11, rcx, rdx, rsi, rdi, r8, r9, r10; push %\\r; .endr\n"
    "mov %rax, %rcx; call serve; .irp r, r10, r9, r8, rdi, rsi, rdx, rcx; pop %\\r; .endr\n"
    "popf; lea 128(%rsp), %rsp; jmp *%rcx");

static void put(short port, char byte) { asm volatile("outb %0, %1" ::"a"(byte), "d"(port)); }
static long copy(void *to, const void *from, long count) {
  long left = count;
  asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(left)::"memory");
  return count;
}

/* Reads or writes the start of the ATA disk, in commands of 256 sectors. */
static void transfer(int writes, void *memory, long bytes) {
  for (long sector = 0; sector * 512 < bytes || sector % 256; sector++) {
    char command[] = {0, sector, sector >> 8, sector >> 16, 0xE0, writes ? 0x30 : 0x20}, status;
    for (int n = 0; n < 6 && sector % 256 == 0; n++) put(0x1F2 + n, command[n]);
    do asm volatile("inb %1, %0" : "=a"(status) : "d"((short)0x1F7));
    while ((status & 0x88) != 8);
    long words = 256;
    if (writes) asm volatile("rep outsw" : "+S"(memory), "+c"(words) : "d"(0x1F0) : "memory");
    else asm volatile("rep insw" : "+D"(memory), "+c"(words) : "d"(0x1F0) : "memory");
  }
}

long load(void) {
  extern char fault[]; /* After a reset, the table of interrupts is at address 0. */
  for (long n = 0, at = (long)fault; n < 32; n++)
    copy((void *)(16 * n), &(long){at >> 16 << 48 | 0x8E0000080000 | (at & 0xFFFF)}, 8);
  heap = HEAP, frames = FRAMES, mapped = 1L << 32;
  transfer(0, in, sizeof *in);
  transfer(0, in, sizeof *in + in->program_bytes + in->input_bytes);
  Elf64_Ehdr *elf = (void *)in->bytes;
  for (Elf64_Phdr *p = (void *)(in->bytes + elf->e_phoff), *end = p + elf->e_phnum; p < end; p++)
    if (p->p_type == PT_LOAD) copy((void *)p->p_vaddr, in->bytes + p->p_offset, p->p_filesz);
  return elf->e_entry;
}

/* Memory is never reused, so it is all zeros. The page on either side stays unmapped. */
static long map(long start, long bytes) {
  if (!start) start = mapped, mapped += (bytes + 2 * PAGE - 1) & -PAGE;
  for (long page = start; page < start + bytes; page += PAGE)
    for (long shift = 39, *table = (long *)0x1000; shift >= 12; shift -= 9) {
      long *entry = table + (page >> shift & 511);
      if (!*entry) *entry = (frames += PAGE) | 3;
      table = (long *)(*entry & -PAGE);
    }
  return frames < 255 << 20 ? start : -ENOMEM;
}

long serve(long a, long b, long c, long number) {
  switch (number) {
  case SYS_read:
    c = c < in->input_bytes - consumed ? c : in->input_bytes - consumed;
    return copy((void *)b, in->bytes + in->program_bytes + (consumed += c) - c, c);
  case SYS_write: return copy(out->bytes + (out->count += c) - c, (void *)b, c);
  case SYS_brk: return heap = a >= HEAP && a < INPUT ? a : heap;
  case SYS_mmap: return map(a, b);
  case SYS_mprotect: return 0;
  case SYS_arch_prctl: /* It sets the thread pointer, or asks for AMX. */
    if (a == 0x1002) asm volatile("wrfsbase %0" ::"r"(b));
    return 0;
  case SYS_sched_getaffinity: return *(long *)c = 1, sizeof(long);
  case SYS_exit_group:
    out->status = a;
    transfer(1, out, sizeof *out + out->count);
    for (const char *word = "Shutdown"; *word; word++) put((short)0x8900, *word);
  }
  return -ENOSYS;
}
