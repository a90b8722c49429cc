/* Linked with `--wrap`, this poisons each allocation and ends it right at an unmapped page. */
#define _DEFAULT_SOURCE
#include <string.h>
#include <sys/mman.h>

void *__wrap_malloc(size_t bytes) {
  size_t room = (bytes / 4096 + 1) * 4096;
  char *pages = mmap(NULL, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? NULL : (char *)memset(pages, 0xFF, room) + room - bytes;
}

void __wrap_free(void *memory) { (void)memory; }
