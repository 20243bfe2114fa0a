/* Passing, mapping and handing back the segments of a pool. pool.h describes the protocol. */
#include "pool.h"

#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "wait.h"

/* Older headers lack this call and its flag. It has one number on x86-64 and aarch64. */
enum { CLOSE_RANGE = 436, UNSHARE_TABLE = 2 };

void *shmt_aligned_hint(size_t size) {
    if (size < HUGE_PAGE_BYTES) return NULL;
    void *space = mmap(NULL, size + HUGE_PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (space == MAP_FAILED) return NULL;
    munmap(space, size + HUGE_PAGE_BYTES);
    return (char *)space + -(uintptr_t)space % HUGE_PAGE_BYTES;
}

shmt_block *shmt_block_map(int descriptor, bool sealed) {
    struct stat file;
    int seals = sealed ? fcntl(descriptor, F_GET_SEALS) : F_SEAL_SHRINK;
    if (fstat(descriptor, &file) || !S_ISREG(file.st_mode) || seals < 0 ||
        !(seals & F_SEAL_SHRINK) || file.st_blocks * 512 < file.st_size ||
        file.st_size < (off_t)sizeof(shmt_pool_segment)) {
        errno = EPROTO;
        return NULL;
    }
    size_t size = (size_t)file.st_size;
    void *base =
        mmap(shmt_aligned_hint(size), size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    shmt_block *block = base == MAP_FAILED ? NULL : malloc(sizeof *block);
    if (!block) {
        if (base != MAP_FAILED) munmap(base, size);
        return NULL;
    }
    *block = (shmt_block){base, size, 1};
    return block;
}

void shmt_block_drop(shmt_block **held) {
    shmt_block *block = *held;
    *held = NULL;
    if (!block || --block->holders) return;
    munmap(block->segment, block->size);
    free(block);
}

void shmt_lease_end(shmt_lease *lease, bool reusable) {
    atomic_store(&lease->block->segment->released, reusable ? lease->ticket : ~lease->ticket);
    shmt_block_drop(&lease->block);
}

/* Calls `sendmsg` if `*descriptor` is valid, and otherwise peeks at one with `recvmsg`. Returns
 * whether the call succeeded and no descriptor was lost. */
static bool transfer(int socket, struct iovec bytes, int *descriptor) {
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control = {0};
    struct msghdr message = {.msg_iov = &bytes,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof(int))};
    if (*descriptor >= 0) {
        control.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(&control.header), descriptor, sizeof(int));
        return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
    }
    if (recvmsg(socket, &message, MSG_DONTWAIT | MSG_PEEK | MSG_CMSG_CLOEXEC) < 0) return false;
    if (control.header.cmsg_type == SCM_RIGHTS)
        memcpy(descriptor, CMSG_DATA(&control.header), sizeof(int));
    errno = EMFILE;
    return *descriptor >= 0 || !(message.msg_flags & MSG_CTRUNC);
}

bool shmt_pool_pass(int socket, unsigned char index, int descriptor) {
    index++;
    return transfer(socket, (struct iovec){&index, 1}, &descriptor);
}

typedef struct {
    int socket;
    struct iovec bytes;
    bool sealed;
    shmt_block *block;
    int error;
    sem_t done;
} attachment;

/* Maps the segment that comes with the next bytes, and leaves those in the socket. */
static void attach(attachment *self) {
    int descriptor = -1;
    if (transfer(self->socket, self->bytes, &descriptor))
        self->block = shmt_block_map(descriptor, self->sealed);
    self->error = self->block ? 0 : errno;
    if (descriptor >= 0) close(descriptor);
}

/* For a process that has no descriptor left. This thread gets its own copy of the table, and frees
 * number 0 in that. Linux has the call from 5.9 on. */
static void *attach_on_own_thread(void *self) {
    if (!syscall(CLOSE_RANGE, 0, 0, UNSHARE_TABLE)) attach(self);
    sem_post(&((attachment *)self)->done);
    return NULL;
}

/* A segment leaves the socket only once it is mapped, so a lack of descriptors or of memory loses
 * no message. The kernel ends a read at the byte that carries a descriptor. */
ssize_t shmt_pool_read_socket(shmt_pool *pool, int socket) {
    unsigned char bytes[64];
    ssize_t count = recv(socket, bytes, sizeof bytes, MSG_DONTWAIT | MSG_PEEK);
    if (count <= 0) return count;
    unsigned index = bytes[count - 1] - 1u;
    if (index < SHMT_POOL_SEGMENTS) {
        attachment next = {socket, {bytes, (size_t)count}, .sealed = pool->sealed};
        attach(&next);
        if (next.error == EMFILE && !sem_init(&next.done, 0, 0) &&
            !shmt_start_thread("shmt-attach", attach_on_own_thread, &next))
            while (sem_wait(&next.done)) continue;
        errno = next.error;
        if (errno == EMFILE || errno == ENOMEM) return -1;
        shmt_block_drop(&pool->blocks[index]);
        pool->blocks[index] = next.block;
    }
    return recv(socket, bytes, (size_t)count, MSG_DONTWAIT);
}

static bool is_valid(const shmt_block *block, shmt_reference reference) {
    return block && reference.length <= block->size - sizeof(shmt_pool_segment) &&
           reference.checksum == reference.ticket + reference.length + block->segment->nonce[0];
}

shmt_status shmt_pool_resolve(shmt_pool *pool, int socket, shmt_reference reference) {
    if (reference.index >= SHMT_POOL_SEGMENTS || !reference.length) return SHMT_CORRUPT;
    /* The segment was passed before the reference was sent, so there is nothing to wait for. */
    while (!is_valid(pool->blocks[reference.index], reference)) {
        ssize_t count = shmt_pool_read_socket(pool, socket);
        if (count < 0 && (errno == EMFILE || errno == ENOMEM)) return SHMT_SYSTEM_ERROR;
        if (count <= 0) return SHMT_CORRUPT;
    }
    shmt_block *block = pool->blocks[reference.index];
    block->holders++; /* first, because the child of another thread's fork drops `incoming` */
    pool->incoming = (shmt_lease){block, reference.ticket, reference.length};
    return SHMT_OK;
}

void shmt_pool_clear(shmt_pool *pool) {
    shmt_block_drop(&pool->incoming.block);
    for (int index = 0; index < SHMT_POOL_SEGMENTS; index++) shmt_block_drop(&pool->blocks[index]);
}
