/* liblamella: a Lamella disk, and the export of guest memory, inside a VMM's own process.
 *
 * Within one major version, functions and status codes are only ever added.
 *
 * Any thread may make any call, at the same time as others, but for the one that ends a handle.
 * Calls block, and are not for signal handlers or for threads that can be cancelled. A handle is of
 * no use in a forked child.
 */
#ifndef LAMELLA_LAMELLA_H
#define LAMELLA_LAMELLA_H

#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LAMELLA_API_MAJOR 1
#define LAMELLA_API_MINOR 0

/* The release of the library that was loaded, such as "0.1.0". */
const char* lamella_version(void);

/* Treat a code that you do not know as LAMELLA_FAILED. */
typedef enum lamella_status {
  LAMELLA_OK = 0,
  LAMELLA_INVALID = 1,      /* The call can never work as written. */
  LAMELLA_NOT_FOUND = 2,    /* It names something that does not exist. */
  LAMELLA_EXISTS = 3,       /* The name is taken. */
  LAMELLA_BUSY = 4,         /* It would work once something else lets go. */
  LAMELLA_UNSUPPORTED = 5,  /* This host, this daemon or this kind of memory cannot do it. */
  LAMELLA_DAMAGED = 6,      /* Stored data failed a check. */
  LAMELLA_FAILED = 7,       /* The operating system or the daemon said no. */
  LAMELLA_OUT_OF_RANGE = 8, /* The request reaches past the end of the disk. */
  LAMELLA_READ_ONLY = 9,    /* An image or a snapshot never changes. */
  LAMELLA_NO_SPACE = 10,    /* The root's file system is full. */
  LAMELLA_IO_ERROR = 11,    /* The host's disk or the store failed. */
  LAMELLA_DETACHED = 12     /* Somebody detached the disk by force. */
} lamella_status;

/* One line on the calling thread's last failed call, valid until its next one fails. */
const char* lamella_error_message(void);

/* Disks */

typedef struct lamella_disk lamella_disk;

/* Attaches `ref` to this process: a disk for writing, or an image or a snapshot for reading.
 * `root` is the root's directory, or NULL for the one that the lamella command would use. */
lamella_status lamella_open(const char* root, const char* ref, lamella_disk** disk);

/* Flushes and detaches. The handle is gone whatever the status. NULL does nothing. */
lamella_status lamella_close(lamella_disk* disk);

/* In bytes. It grows with `lamella resize`. */
uint64_t lamella_size(const lamella_disk* disk);
int lamella_is_read_only(const lamella_disk* disk);

/* Any offset and length will do. A request moves all of its bytes or fails. Once a write has
 * returned it survives the death of any process, and after a flush also a power cut. */
lamella_status lamella_read(lamella_disk* disk, uint64_t offset, void* buffer, size_t length);
lamella_status lamella_write(lamella_disk* disk, uint64_t offset, const void* buffer,
                             size_t length);
lamella_status lamella_readv(lamella_disk* disk, uint64_t offset, const struct iovec* parts,
                             size_t count);
lamella_status lamella_writev(lamella_disk* disk, uint64_t offset, const struct iovec* parts,
                              size_t count);
lamella_status lamella_flush(lamella_disk* disk);

/* The range reads as zeros afterwards, and its space is freed. */
lamella_status lamella_discard(lamella_disk* disk, uint64_t offset, uint64_t length);

/* Takes the snapshot DISK@`name`, while requests go on. It holds every write that has returned. */
lamella_status lamella_snapshot(lamella_disk* disk, const char* name);

/* Lets all disks copy hot blocks through mappings, which saves a system call on each. For that the
 * library installs a SIGBUS handler, which passes on the faults that are not its own. Install your
 * own handler first. */
void lamella_allow_sigbus_handler(void);

/* Guest memory */

typedef struct lamella_memory lamella_memory;

/* Freezes a copy-on-write view of the regions in a parked child process. This call is the whole
 * pause: stop the guest before it, and resume the guest after it. Each region is page-aligned and
 * lies in private, readable mappings. */
lamella_status lamella_memory_freeze(const struct iovec* regions, size_t count,
                                     lamella_memory** memory);

/* Stores the frozen regions, end to end, as the image or snapshot `name`. Zero pages take no space.
 * After a failure you may try again. These may be NULL:
 *   root          as for lamella_open
 *   base          an earlier export; only the pages that differ from it are stored
 *   tenant        whose memory it is; by default the base's tenant, or none
 *   stored_bytes  gets the size of the pages that were stored */
lamella_status lamella_memory_store(lamella_memory* memory, const char* root, const char* name,
                                    const char* base, const char* tenant, uint64_t* stored_bytes);

/* Ends the child, and frees the pages that only it held. NULL does nothing. */
void lamella_memory_release(lamella_memory* memory);

#ifdef __cplusplus
}
#endif

#endif
