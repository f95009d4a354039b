/* embed DISK plays a VMM whose guest counts, in its memory and on its disk, and saves both twice.
 *
 *   cc embed.c -o embed $(pkg-config --cflags --libs lamella)
 *   lamella create demo --size 1G && ./embed demo && lamella ls
 */
#include <inttypes.h>
#include <lamella/lamella.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { kMemoryBytes = 64 << 20 };

static void check(lamella_status status) {
  if (status == LAMELLA_OK) return;
  fprintf(stderr, "embed: %s\n", lamella_error_message());
  exit(1);
}

static void run_guest(uint64_t* counter, lamella_disk* disk) {
  for (int step = 0; step < 1000; ++step) {
    ++*counter;
    check(lamella_write(disk, 0, counter, sizeof *counter));
  }
  check(lamella_flush(disk));
}

/* Saves DISK@`name`, and the memory of the same instant as `memory_name`. */
static void save(const struct iovec* ram, lamella_disk* disk, const char* name,
                 const char* memory_name, const char* earlier_memory) {
  /* A real VMM stops its vCPUs and drains its devices here. */
  lamella_memory* frozen;
  check(lamella_memory_freeze(ram, 1, &frozen));
  check(lamella_snapshot(disk, name));

  /* The guest runs on, which no longer changes what is stored. */
  run_guest(ram->iov_base, disk);

  uint64_t stored;
  check(lamella_memory_store(frozen, NULL, memory_name, earlier_memory, NULL, &stored));
  lamella_memory_release(frozen);
  printf("%s: stored %" PRIu64 " of %zu bytes\n", memory_name, stored, ram->iov_len);
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fputs("usage: embed DISK\n", stderr);
    return 2;
  }
  const struct iovec ram = {
      mmap(NULL, kMemoryBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
      kMemoryBytes};
  if (ram.iov_base == MAP_FAILED) {
    perror("embed: mmap");
    return 1;
  }
  lamella_disk* disk;
  check(lamella_open(NULL, argv[1], &disk));

  run_guest(ram.iov_base, disk);
  save(&ram, disk, "one", "memory@one", NULL);
  save(&ram, disk, "two", "memory@two", "memory@one");

  check(lamella_close(disk));
  return 0;
}
